# An autoscaling AWS cluster: a CPU head, and up to eight spot GPU workers. See docs/cluster.md.
# Replace every value that contains REPLACE.
cluster_name: wsod
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REPLACE-registry/wsod:0.6.0
  container_name: wsod
  run_options:
    - --shm-size=8g
    - --env=WSOD_HOME=s3://REPLACE-bucket/wsod
    - --env=MLFLOW_TRACKING_URI=http://REPLACE-mlflow-host:5000
    - --env=RAY_AUTH_TOKEN_PATH=/etc/wsod/token

file_mounts:
  /etc/wsod/token: ~/.ray/auth_token

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # runs the driver (CAM fitting and evaluation), but no actors
    node_config:
      InstanceType: m7i.2xlarge
      # Without this, Ray creates a security group that allows SSH from any address.
      SecurityGroupIds: &groups [sg-REPLACE]
      SubnetIds: &subnets [subnet-REPLACE]
      IamInstanceProfile: {Name: REPLACE-head-profile}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 16, GPU: 1}
    node_config:
      InstanceType: g6.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      SecurityGroupIds: *groups
      SubnetIds: *subnets
      IamInstanceProfile: {Name: REPLACE-worker-profile}
      BlockDeviceMappings: *disk

setup_commands: []
head_setup_commands: []
worker_setup_commands: []
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
