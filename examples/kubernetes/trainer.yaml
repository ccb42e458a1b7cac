# A runtime for Kubeflow Trainer 2, and a job that uses it. docs/kubernetes.md says what to create first.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: ClusterTrainingRuntime
metadata:
  name: endospore
  labels:
    trainer.kubeflow.org/framework: torch
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      network:
        publishNotReadyAddresses: true
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              completionMode: Indexed
              # A dead pod is made anew with its index, and the others keep running.
              backoffLimitPerIndex: 10
              maxFailedIndexes: 0
              podReplacementPolicy: Failed
              podFailurePolicy:
                rules:
                  - action: Ignore  # Evicted, preempted, or lost with its host.
                    onPodConditions: [{ type: DisruptionTarget, status: "True" }]
                  - action: Ignore  # The run has saved and stopped, and resumes in new pods.
                    onExitCodes: { operator: In, values: [75] }
                  - action: FailJob  # The run has failed, or its flags are wrong.
                    onExitCodes: { operator: In, values: [1, 2] }
              template:
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 150  # Above --grace-period, which is 120 s.
                  tolerations:  # Leave a silent host after 30 s, and not after 5 minutes.
                    - key: node.kubernetes.io/unreachable
                      operator: Exists
                      effect: NoExecute
                      tolerationSeconds: 30
                    - key: node.kubernetes.io/not-ready
                      operator: Exists
                      effect: NoExecute
                      tolerationSeconds: 30
                  containers:
                    - name: node
                      image: your-image
                      workingDir: /workspace  # The script is here, and a relative run folder is shared.
                      command: [endospore, run]
                      env:  # Trainer adds the other PET_ variables.
                        - name: PET_RDZV_ID
                          valueFrom:
                            fieldRef: { fieldPath: "metadata.labels['batch.kubernetes.io/job-name']" }
                        - name: PET_LOCAL_ADDR  # Pod 0 listens here, while DNS may still name the pod before it.
                          valueFrom:
                            fieldRef: { fieldPath: status.podIP }
                        - name: ENDOSPORE_TOKEN
                          valueFrom:
                            secretKeyRef: { name: endospore, key: token }
                      resources:
                        limits: { nvidia.com/gpu: 8 }
                      volumeMounts:
                        - { name: workspace, mountPath: /workspace }
                        - { name: shm, mountPath: /dev/shm }
                  volumes:
                    - name: workspace
                      persistentVolumeClaim: { claimName: workspace }  # ReadWriteMany
                    - name: shm  # The default of 64 MB is too little for data loaders and NCCL.
                      emptyDir: { medium: Memory }
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train
spec:
  runtimeRef:
    name: endospore
  trainer:
    numNodes: 3
    args: [train.py]
