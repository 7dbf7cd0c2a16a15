# kubectl apply -f kuberay/rayjob.yaml      For KubeRay 1.6 or later. See docs/cluster.md.
# Replace each value that starts with YOUR.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: cfr-learn
spec:
  entrypoint: >-
    cfr learn s3://YOUR_BUCKET/xray --config gpu --set cache.dir=s3://YOUR_BUCKET/cache
  backoffLimit: 2  # Another try skips finished domains, and resumes the rest.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: head
              resources:
                limits: {cpu: "4", memory: 24Gi}
              <<: &every_node
                image: YOUR_IMAGE
                env:
                  # Keep these in step with the maxReplicas of the groups cpu and gpu.
                  - {name: CFR_MAX_CPUS, value: "28"}
                  - {name: CFR_MAX_GPUS, value: "8"}
                envFrom:
                  - secretRef: {name: cfr-mlflow}
                  - secretRef: {name: cfr-s3, optional: true}
                  - secretRef: {name: cfr-hub, optional: true}
    workerGroupSpecs:
      - groupName: cpu  # For heads and for reading data.
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                resources:
                  limits: {cpu: "7", memory: 24Gi}
                <<: *every_node
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                resources:
                  limits: {cpu: "7", memory: 56Gi, nvidia.com/gpu: 1}
                <<: *every_node
