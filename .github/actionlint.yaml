self-hosted-runner:
  labels: [baton-integration, baton-1-gpu, baton-2-gpu, baton-4-gpu, baton-8-gpu]
