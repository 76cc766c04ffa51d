# Workers of one pod each, whose roles the gateway balances.
# There is no `replicas`, so that applying this again keeps the number that you or the autoscaler have set.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-workers
spec:
  minReadySeconds: 10  # for gateways to load a new tokenizer before an old worker goes
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: baton, role: worker}
  template:
    metadata:
      labels: {app: baton, role: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "30000"}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 600  # used only by streams that no other worker can take
      containers:
        - name: worker
          image: baton:0.1.0
          command: [python, -m, launch_server]
          args:
            - --model-path=Qwen/Qwen3-32B
            - --served-model-name=Qwen/Qwen3-32B  # what clients ask for; keep it when the path changes
            - --host=0.0.0.0
            - --tp-size=2
            - --reasoning-parser=qwen3
            - --tool-call-parser=qwen25
            - --disaggregation-mode=decode
            - --enable-pd-role-switch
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
          resources:
            requests: {cpu: 8, memory: 32Gi}
            limits:
              nvidia.com/gpu: 2
              rdma/hca: 1  # the name that your RDMA device plugin gives
          securityContext:
            capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: cache, persistentVolumeClaim: {claimName: baton-cache}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
