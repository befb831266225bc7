"""A job's whole life through kubeflow-training, beside a wrapped job that names no runPolicy."""

import sys

from kubeflow.training import TrainingClient


def train():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    value = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(value)
    print(f"rank {dist.get_rank()} has the sum {value.item()}")
    dist.destroy_process_group()


namespace = sys.argv[1]
client = TrainingClient(namespace=namespace)


def names():
    return sorted(job.metadata.name for job in client.list_jobs())


assert client.is_job_running("wrapped")
client.create_job(
    name="function",
    train_func=train,
    num_workers=2,
    num_procs_per_worker=1,
    resources_per_worker={"gpu": 8},
    queue_name="default-queue",
)
assert names() == ["function", "wrapped"]

client.wait_for_job_conditions("function", wait_timeout=300, polling_interval=1)
assert client.is_job_succeeded("function") and not client.is_job_failed("function")
assert sorted(client.get_job_pod_names("function")) == ["function-master-0", "function-worker-0"]

logs, events = client.get_job_logs("function", verbose=True)
assert list(logs) == ["function-master-0"], logs
assert "rank 0 has the sum 3" in logs["function-master-0"], logs
assert "pod/function-master-0" in events, events
logs, _ = client.get_job_logs("function", is_master=False, replica_type="worker", replica_index=0)
assert "rank 1 has the sum 3" in logs["function-worker-0"], logs

job = client.get_job("function")
job.metadata.labels["reviewed"] = "yes"
client.update_job(job, "function")
assert client.get_job("function").metadata.labels["reviewed"] == "yes"

# Its fine-tuning call makes a claim with this same client.
room = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}}
client.core_api.create_namespaced_persistent_volume_claim(namespace, {"metadata": {"name": "model"}, "spec": room})

client.delete_job("function")
assert names() == ["wrapped"]
