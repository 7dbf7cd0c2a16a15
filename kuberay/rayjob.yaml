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
                  - {name: CFR_MAX_GPUS, value: "8"}  # Keep it in step with maxReplicas.
                envFrom:
                  - secretRef: {name: cfr-mlflow}
                  - secretRef: {name: cfr-s3, optional: true}
                  - secretRef: {name: cfr-hub, optional: true}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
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
