apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef: { kind: TrainingRuntime, name: muster-torch }
  trainer:
    numNodes: 2
    numProcPerNode: 2
    args: [/workspace/train.py] # What follows `torchrun`.
