# A CPU head and GPU workers that scale from zero, on AWS. docs/clusters.md has the steps.
# Change the five lines marked EDIT, then run `ray up cluster.yaml` from this folder.
cluster_name: riskheads
max_workers: &max_workers 4 # when you change it, change RISKHEADS_MAX_GPUS below too
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1 # EDIT: your bucket's region
  cache_stopped_nodes: false # spot nodes can't be stopped, only terminated
  # Ray's launcher opens SSH and nothing else. The dashboard is reached through `ray dashboard`'s tunnel.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # On demand, because it runs the driver. With no CPUs to offer, it gets no scoring or training.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7i.xlarge
      # Ray's default image is too old for torch's wheels.
      ImageId: &image ami-00000000000000000 # EDIT: the Deep Learning Base GPU AMI (Ubuntu 24.04) in your region
      IamInstanceProfile: {Name: riskheads-head} # EDIT: may use the bucket and launch workers
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    # Spot is safe here: a lost node costs a scoring task, or training since its last checkpoint.
    resources: {} # read from the instance type
    min_workers: 0
    max_workers: *max_workers
    node_config:
      InstanceType: g6.2xlarge
      ImageId: *image
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: riskheads-worker} # EDIT: may use the bucket
      BlockDeviceMappings: *disk

# Named one by one, so that nothing else in this folder is uploaded.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token # made by `ray get-auth-token --generate`
  ~/riskheads/heads: heads
  ~/riskheads/pipelines: pipelines
  ~/riskheads/pyproject.toml: pyproject.toml
  ~/riskheads/constraints.txt: constraints.txt
  ~/riskheads/README.md: README.md
rsync_exclude: ["**/__pycache__"]

# These replace the launcher's defaults, which install a nightly Ray.
setup_commands:
  - test -x ~/env/bin/python || (sudo apt-get update -qq && sudo apt-get -o DPkg::Lock::Timeout=600 install -y -qq python3-venv && python3 -m venv ~/env)
  - ~/env/bin/python -m pip install --quiet --constraint ~/riskheads/constraints.txt "$HOME/riskheads[s3]"
  - |
    cat > ~/.riskheads.env <<'END'
    export MLFLOW_TRACKING_URI=http://mlflow.example.com:5000 RISKHEADS_WORKSPACE=s3://my-bucket/workspace # EDIT
    export RISKHEADS_MAX_GPUS=4 RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 PATH=$HOME/env/bin:$PATH
    END
  - grep -q riskheads.env ~/.bashrc || echo '. ~/.riskheads.env' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
