# Baton's gateway, which finds workers by their labels, balances their roles and hides a lost one.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: baton-gateway
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: baton-gateway
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: baton-gateway
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: baton-gateway}
subjects:
  - {kind: ServiceAccount, name: baton-gateway}
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, role: gateway}
  ports:
    - {name: http, port: 80, targetPort: 30000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: baton, role: gateway}
  template:
    metadata:
      labels: {app: baton, role: gateway}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
    spec:
      serviceAccountName: baton-gateway
      terminationGracePeriodSeconds: 600
      containers:
        - name: gateway
          image: baton:0.1.0
          command: [python, -m, baton.launch_router]
          args:
            - --host=0.0.0.0
            - --worker-startup-timeout-secs=3600
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=30000
            - --selector=app=baton role=worker
            - --balance-roles
            - --slo-ttft-ms=2000
            - --slo-tpot-ms=50
            # For single-node.yaml or multi-node.yaml, put these two lines in place of the last four.
            # - --prefill-selector=app=baton role=prefill
            # - --decode-selector=app=baton role=decode
          ports:
            - {name: http, containerPort: 30000}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          envFrom:
            - secretRef: {name: baton}
          readinessProbe:
            httpGet: {path: /health, port: 30000}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:  # not /health: a restart cannot bring workers back
            tcpSocket: {port: 30000}
            initialDelaySeconds: 10
          lifecycle:
            preStop:  # the Service stops sending before the drain begins
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "2", memory: 2Gi}
