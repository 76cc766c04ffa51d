# Baton's gateway, which hides a lost worker. It lists each worker by name: add a line for each replica.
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
      terminationGracePeriodSeconds: 600
      containers:
        - name: gateway
          image: baton:0.1.0
          command: [python, -m, baton.launch_router]
          args:
            - --host=0.0.0.0
            - --worker-startup-timeout-secs=3600
            - --prefill=http://prefill-0.prefill:30000
            - --prefill=http://prefill-1.prefill:30000
            - --decode=http://decode-0.decode:30000
            - --decode=http://decode-1.decode:30000
          ports:
            - {name: http, containerPort: 30000}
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
