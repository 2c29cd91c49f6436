# An elastic run on two to four GPU nodes, with its output in an object store. See docs/clusters.md.
# This file was checked against the schema of Kubernetes 1.33. It has never run on a cluster.
#
# Replace the image by one that has `pip install 'ds_toolkit[s3]'`, and create the secret:
#   kubectl create secret generic object-store --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
---
apiVersion: v1
kind: Service
metadata:
  name: rendezvous
spec:
  selector:
    app: rendezvous
  ports:
    - port: 29400
---
# torchrun's store must outlive the workers. Put it on a node that is not preemptible.
apiVersion: v1
kind: Pod
metadata:
  name: rendezvous
  labels:
    app: rendezvous
spec:
  containers:
    - name: store
      image: registry.example/ds-toolkit
      command:
        - python
        - -c
        - import signal, torch.distributed as d; store = d.TCPStore('0.0.0.0', 29400, is_master=True); signal.pause()
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fine-tune
spec:
  # Without `completions`, a lost pod is replaced until one pod has finished.
  parallelism: 4
  backoffLimit: 100
  template:
    spec:
      restartPolicy: Never
      # After SIGTERM, torchrun gives the ranks 30 s to save.
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          image: registry.example/ds-toolkit
          command:
            - torchrun
            - --nnodes=2:4
            - --nproc_per_node=8
            - --max_restarts=100
            - --rdzv_backend=c10d
            - --rdzv_endpoint=rendezvous:29400
            - --rdzv_id=fine-tune
            - --rdzv_conf=is_host=false
            - --local_addr=$(POD_IP)
            - --module
            - ds_toolkit
            - train
            - --model_name_or_path=HuggingFaceTB/SmolLM2-135M
            - --train_file=s3://my-bucket/train.jsonl
            - --output_dir=s3://my-bucket/runs/fine-tune
            - --resume_from_checkpoint=latest
            - --global_batch_size=256
            - --save_minutes=10
            - --save_total_limit=2
          env:
            - name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE
              value: "1"
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
          envFrom:
            - secretRef:
                name: object-store
          resources:
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            # NCCL needs more shared memory than a container's default.
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: shared-memory
          emptyDir:
            medium: Memory
