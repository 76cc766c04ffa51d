# Who may connect to workers. The ports of torch, Mooncake and NIXL have no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-workers
spec:
  podSelector: &workers
    matchLabels: {app: baton}
    matchExpressions:
      - {key: role, operator: In, values: [worker, prefill, decode, prefill-node, decode-node]}
  policyTypes: [Ingress]
  ingress:
    - from:  # on any port, since each worker reads the others' caches at ports that they choose
        - podSelector: *workers
    - from:
        - podSelector:
            matchLabels: {app: baton}
            matchExpressions:
              - {key: role, operator: In, values: [gateway, router]}
        - namespaceSelector:  # where your Prometheus runs
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 30000}
