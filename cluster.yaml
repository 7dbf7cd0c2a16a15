# ray up cluster.yaml      A CPU head and autoscaled workers on AWS. See docs/cluster.md.
# Replace each value that starts with YOUR.
cluster_name: cfr-ray
auth_mode: token
max_workers: 12  # Of both kinds together.
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  use_internal_ips: true  # Run `ray up` inside the network, or through a VPN.
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: YOUR_IMAGE  # Built from the Dockerfile.
  container_name: cfr-ray
  run_options: ["--ulimit nofile=65536:65536"]

# These run on each machine before the image is pulled. For a public image, remove the login.
initialization_commands:
  - >-
    aws ecr get-login-password --region us-west-2
    | docker login --username AWS --password-stdin YOUR_REGISTRY

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: YOUR_HEAD_PROFILE}
      <<: &every_node
        # AWS's newest Ubuntu with Docker and NVIDIA's driver, which must be 580 or later for CUDA 13.
        # EC2 looks up its id in each region. Ray's default, from Ubuntu 18.04, has too old a driver.
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
        # Without a group of your own, Ray makes one that opens SSH to the world.
        SecurityGroupIds: [YOUR_SECURITY_GROUP]
        SubnetIds: [YOUR_SUBNET]
        BlockDeviceMappings:
          - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, Encrypted: true}}
  cpu:  # For heads, `--upstream` and reading data.
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8}
    node_config:
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: YOUR_WORKER_PROFILE}
      <<: *every_node
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6e.2xlarge  # One L40S, with 48 GB.
      IamInstanceProfile: {Name: YOUR_WORKER_PROFILE}
      <<: *every_node

file_mounts:
  ~/cluster.env: ./cluster.env

# The image has everything. Ray's defaults would install packages.
setup_commands: []
head_setup_commands: []

# CFR_MAX_CPUS is the CPUs of all `cpu` workers, and CFR_MAX_GPUS the GPUs of all `gpu` workers.
# Keep them in step with each kind's max_workers.
head_start_ray_commands:
  - ray stop
  - >-
    set -a; . ~/cluster.env; CFR_MAX_CPUS=32; CFR_MAX_GPUS=8; set +a;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    set -a; . ~/cluster.env; CFR_MAX_CPUS=32; CFR_MAX_GPUS=8; set +a;
    ray start --address=$RAY_HEAD_IP:6379
