# Workers of one pod each, with fixed roles. gateway.yaml says which of its lines to change for them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-flags
data:
  prefill.yaml: |
    disaggregation-mode: prefill
    host: 0.0.0.0
    model-path: Qwen/Qwen3-32B
    served-model-name: Qwen/Qwen3-32B
    tp-size: 2
  decode.yaml: |
    disaggregation-mode: decode
    host: 0.0.0.0
    model-path: Qwen/Qwen3-32B
    served-model-name: Qwen/Qwen3-32B
    tp-size: 2
    reasoning-parser: qwen3
    tool-call-parser: qwen25
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 2
  minReadySeconds: 10  # for gateways to load a new tokenizer before an old worker goes
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: baton, role: prefill}
  template:
    metadata:
      labels: {app: baton, role: prefill}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000", sglang.ai/bootstrap-port: "8998"}
    spec:
      terminationGracePeriodSeconds: 600
      containers:
        - name: worker
          image: baton:0.1.0
          command: [python, -m, launch_server]
          args:
            - --config=/etc/baton/prefill.yaml
          ports:
            - {name: http, containerPort: 30000}
            - {name: bootstrap, containerPort: 8998}
          env:
            - name: SGLANG_HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          envFrom:
            - secretRef: {name: baton}
          startupProbe:  # an hour to download, load and compile
            httpGet: {path: /health, port: 30000}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: 30000}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:  # slower than --watchdog-timeout, which ends a stuck worker with a reason
            httpGet: {path: /health, port: 30000}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 36
          lifecycle:
            preStop:  # routers stop sending before the drain begins
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: 8, memory: 32Gi}
            limits:
              nvidia.com/gpu: 2
              rdma/hca: 1  # the name that your RDMA device plugin gives
          securityContext:
            capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
          volumeMounts:
            - {name: flags, mountPath: /etc/baton}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: flags, configMap: {name: baton-flags}}
        - {name: cache, persistentVolumeClaim: {claimName: baton-cache}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  minReadySeconds: 10  # for gateways to load a new tokenizer before an old worker goes
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: baton, role: decode}
  template:
    metadata:
      labels: {app: baton, role: decode}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
    spec:
      terminationGracePeriodSeconds: 600
      containers:
        - name: worker
          image: baton:0.1.0
          command: [python, -m, launch_server]
          args:
            - --config=/etc/baton/decode.yaml
          ports:
            - {name: http, containerPort: 30000}
          env:
            - name: SGLANG_HOST_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          envFrom:
            - secretRef: {name: baton}
          startupProbe:  # an hour to download, load and compile
            httpGet: {path: /health, port: 30000}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: 30000}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:  # slower than --watchdog-timeout, which ends a stuck worker with a reason
            httpGet: {path: /health, port: 30000}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 36
          lifecycle:
            preStop:  # routers stop sending before the drain begins
              exec: {command: [sleep, "10"]}
          resources:
            requests: {cpu: 8, memory: 32Gi}
            limits:
              nvidia.com/gpu: 2
              rdma/hca: 1  # the name that your RDMA device plugin gives
          securityContext:
            capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
          volumeMounts:
            - {name: flags, mountPath: /etc/baton}
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: flags, configMap: {name: baton-flags}}
        - {name: cache, persistentVolumeClaim: {claimName: baton-cache}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
