# Three nodes of eight GPUs as an Indexed Job. docs/kubernetes.md says what to create first.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None  # Headless: it gives pod 0 the name train-0.train.
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 3  # These two and PET_NNODES are the number of nodes.
  parallelism: 3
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
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 150  # Above --grace-period, which is 120 s.
      tolerations:  # Leave a silent host after 30 s, and not after 5 minutes.
        - { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 30 }
        - { key: node.kubernetes.io/not-ready, operator: Exists, effect: NoExecute, tolerationSeconds: 30 }
      containers:
        - name: node
          image: your-image
          workingDir: /workspace  # The script is here, and a relative run folder is shared.
          command: [endospore, run]
          args: [train.py]
          env:
            - { name: PET_NNODES, value: "3" }
            - { name: PET_NPROC_PER_NODE, value: gpu }
            - { name: PET_MASTER_ADDR, value: train-0.train }
            - { name: PET_MASTER_PORT, value: "29500" }
            - name: PET_NODE_RANK
              valueFrom:
                fieldRef: { fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']" }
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
