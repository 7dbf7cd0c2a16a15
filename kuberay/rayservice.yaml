# kubectl apply -f kuberay/rayservice.yaml      For KubeRay 1.6 or later. See docs/cluster.md.
# Replace each value that starts with YOUR.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: cfr
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}  # Callers need the key in the secret cfr-api.
    applications:
      - name: cfr
        route_prefix: /
        import_path: cfr_ray.serving.application:build
        args: {agent: default, release: champion}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          volumes: &volumes
            - name: backbone
              persistentVolumeClaim: {claimName: YOUR_BACKBONE_CLAIM, readOnly: true}
          containers:
            - name: head
              resources:
                limits: {cpu: "4", memory: 16Gi}
              <<: &every_node
                image: YOUR_IMAGE
                volumeMounts:
                  - {name: backbone, mountPath: /backbone, readOnly: true}
                env:
                  - {name: CFR_BACKBONE_FOLDER, value: /backbone}
                  # Keep these in step with the maxReplicas of the groups cpu and gpu.
                  - {name: CFR_MAX_CPUS, value: "14"}
                  - {name: CFR_MAX_GPUS, value: "4"}
                envFrom:
                  - secretRef: {name: cfr-api}
                  - secretRef: {name: cfr-mlflow}
                  - secretRef: {name: cfr-s3, optional: true}
                  - secretRef: {name: cfr-hub, optional: true}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            volumes: *volumes
            containers:
              - name: worker
                resources:
                  limits: {cpu: "7", memory: 56Gi, nvidia.com/gpu: 1}
                # Ready when this node's proxy is not draining, and some replica has its model.
                readinessProbe: &ready
                  exec:
                    command:
                      - wget
                      - --quiet
                      - --output-document=-
                      - http://127.0.0.1:8000/-/healthz
                      - http://127.0.0.1:8000/health
                  periodSeconds: 10
                  timeoutSeconds: 10
                <<: *every_node
      - groupName: cpu  # For heads, and for a server with `upstream`.
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            volumes: *volumes
            containers:
              - name: worker
                resources:
                  limits: {cpu: "7", memory: 24Gi}
                readinessProbe: *ready
                <<: *every_node
