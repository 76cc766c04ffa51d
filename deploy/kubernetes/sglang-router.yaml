# sglang-router, which finds the workers that are ready by their labels. Prefer gateway.yaml:
# sglang-router 0.3.2 drops `cache_salt`, so tenants behind it share cached prefixes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: baton-router
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: baton-router
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: baton-router
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: baton-router}
subjects:
  - {kind: ServiceAccount, name: baton-router}
---
apiVersion: v1
kind: Service
metadata:
  name: baton
spec:
  selector: {app: baton, role: router}
  ports:
    - {name: http, port: 80, targetPort: 30000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-router
spec:
  replicas: 1
  selector:
    matchLabels: {app: baton, role: router}
  template:
    metadata:
      labels: {app: baton, role: router}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "29000"}
    spec:
      serviceAccountName: baton-router
      terminationGracePeriodSeconds: 600
      containers:
        - name: router
          image: baton:0.1.0
          command: [python, -m, sglang_router.launch_router]
          args:
            - --host=0.0.0.0
            - --port=30000
            - --api-key=$(BATON_API_KEY)  # the workers'
            - --shutdown-grace-period-secs=580
            - --pd-disaggregation
            - --service-discovery
            - --service-discovery-namespace=$(NAMESPACE)
            - --service-discovery-port=30000
            - --prefill-selector=app=baton role=prefill
            - --decode-selector=app=baton role=decode
          ports:
            - {name: http, containerPort: 30000}
            - {name: metrics, containerPort: 29000}
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: BATON_API_KEY  # not optional: if it were unset, the text `$(BATON_API_KEY)` would be the key
              valueFrom: {secretKeyRef: {name: baton, key: BATON_API_KEY}}
          readinessProbe:
            httpGet: {path: /readiness, port: 30000}
            periodSeconds: 5
          livenessProbe:
            httpGet: {path: /liveness, port: 30000}
            initialDelaySeconds: 10
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: "2", memory: 2Gi}
