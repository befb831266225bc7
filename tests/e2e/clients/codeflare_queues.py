"""The queue calls of codeflare-sdk, which speak v1beta1."""

import sys

from codeflare_sdk import list_local_queues
from codeflare_sdk.common.kueue import kueue

namespace = sys.argv[1]

assert [queue["name"] for queue in list_local_queues(namespace)] == ["chosen", "default-queue"]
assert kueue.get_default_kueue_name(namespace) == "chosen"
assert kueue.local_queue_exists(namespace, "default-queue")
assert not kueue.local_queue_exists(namespace, "missing")

job = {"metadata": {}}
kueue.add_queue_label(job, namespace, None)
assert job["metadata"]["labels"] == {"kueue.x-k8s.io/queue-name": "chosen"}

# A role that is bound in one namespace cannot read the classes, and the client carries on without.
assert kueue.priority_class_exists("any") is None
