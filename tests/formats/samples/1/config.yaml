version: 1
username: ada
prefix: team
namespace: research
backend: kubernetes
api_url: https://gateway.example.com
token: sample-token
ca_file: /etc/aiokt/ca.pem
kubeconfig: /etc/aiokt/kubeconfig
kube_context: staging
install_namespace: platform
stream_logs: false
stream_metrics: false
launch_timeout: 120.0
volumes:
- notes
- models
