//! Kubeflow TrainJobs.
