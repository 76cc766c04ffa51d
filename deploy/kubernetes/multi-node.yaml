# Workers of two pods each, with fixed roles. gateway.yaml says which of its lines to change for them.
apiVersion: v1
kind: ConfigMap
metadata:
  name: baton-flags
data:
  prefill.yaml: |
    disaggregation-mode: prefill
    host: 0.0.0.0
    model-path: deepseek-ai/DeepSeek-V3.1-Terminus
    served-model-name: deepseek-ai/DeepSeek-V3.1-Terminus
    nnodes: 2
    tp-size: 16
    attn-dp-size: 16
    moe-a2a-backend: deepep
    page-size: 64
    speculative-algorithm: nextn
    deepep-mode: normal
    chunked-prefill-size: 65536
  decode.yaml: |
    disaggregation-mode: decode
    host: 0.0.0.0
    model-path: deepseek-ai/DeepSeek-V3.1-Terminus
    served-model-name: deepseek-ai/DeepSeek-V3.1-Terminus
    nnodes: 2
    tp-size: 16
    attn-dp-size: 16
    moe-a2a-backend: deepep
    page-size: 64
    speculative-algorithm: nextn
    deepep-mode: low_latency
    max-running-requests: 1024
    # For tools, add `tool-call-parser: auto` here, and `chat-template: deepseek-v31-tools` to both roles.
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: prefill
spec:
  replicas: 2
  startupPolicy: LeaderCreated  # a leader is ready only once its other nodes have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 0}
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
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
              - --dist-init-addr=$(SGLANG_HOST_IP):5000  # its name may not resolve yet
            ports:
              - {name: http, containerPort: 30000}
              - {name: bootstrap, containerPort: 8998}
            env: &env
              - name: SGLANG_HOST_IP
                valueFrom: {fieldRef: {fieldPath: status.podIP}}
              - {name: NVIDIA_GDRCOPY, value: enabled}  # the runtime then gives /dev/gdrdrv, for DeepEP
            envFrom: &envFrom
              - secretRef: {name: baton}
            startupProbe: &startupProbe  # an hour to download, load and compile
              httpGet: {path: /health, port: 30000}
              periodSeconds: 5
              failureThreshold: 720
            readinessProbe: &readinessProbe
              httpGet: {path: /health, port: 30000}
              periodSeconds: 5
              timeoutSeconds: 3
            livenessProbe: &livenessProbe  # slower than --watchdog-timeout, which ends a stuck worker with a reason
              httpGet: {path: /health, port: 30000}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 36
            lifecycle: &lifecycle
              preStop:  # routers stop sending before the drain begins
                exec: {command: [sleep, "10"]}
            resources: &resources
              requests: {cpu: 32, memory: 128Gi}
              limits:
                nvidia.com/gpu: 8
                rdma/hca: 1  # the name that your RDMA device plugin gives
            securityContext: &securityContext
              capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
            volumeMounts: &volumeMounts
              - {name: flags, mountPath: /etc/baton}
              - {name: cache, mountPath: /cache}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: flags, configMap: {name: baton-flags}}
          - {name: cache, persistentVolumeClaim: {claimName: baton-cache}}
          - {name: shared-memory, emptyDir: {medium: Memory}}
    workerTemplate:
      metadata:
        labels: {app: baton, role: prefill-node}
      spec:
        terminationGracePeriodSeconds: 600
        containers:
          - name: worker
            image: baton:0.1.0
            command: [python, -m, launch_server]
            args:
              - --config=/etc/baton/prefill.yaml
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):5000
              - --node-rank=$(LWS_WORKER_INDEX)
            env: *env
            envFrom: *envFrom
            startupProbe: *startupProbe
            readinessProbe: *readinessProbe
            livenessProbe: *livenessProbe
            lifecycle: *lifecycle
            resources: *resources
            securityContext: *securityContext
            volumeMounts: *volumeMounts
        volumes: *volumes
---
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: decode
spec:
  replicas: 2
  startupPolicy: LeaderCreated  # a leader is ready only once its other nodes have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration: {maxSurge: 1, maxUnavailable: 0}
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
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
              - --dist-init-addr=$(SGLANG_HOST_IP):5000  # its name may not resolve yet
            ports:
              - {name: http, containerPort: 30000}
            env: &env
              - name: SGLANG_HOST_IP
                valueFrom: {fieldRef: {fieldPath: status.podIP}}
              - {name: NVIDIA_GDRCOPY, value: enabled}  # the runtime then gives /dev/gdrdrv, for DeepEP
            envFrom: &envFrom
              - secretRef: {name: baton}
            startupProbe: &startupProbe  # an hour to download, load and compile
              httpGet: {path: /health, port: 30000}
              periodSeconds: 5
              failureThreshold: 720
            readinessProbe: &readinessProbe
              httpGet: {path: /health, port: 30000}
              periodSeconds: 5
              timeoutSeconds: 3
            livenessProbe: &livenessProbe  # slower than --watchdog-timeout, which ends a stuck worker with a reason
              httpGet: {path: /health, port: 30000}
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 36
            lifecycle: &lifecycle
              preStop:  # routers stop sending before the drain begins
                exec: {command: [sleep, "10"]}
            resources: &resources
              requests: {cpu: 32, memory: 128Gi}
              limits:
                nvidia.com/gpu: 8
                rdma/hca: 1  # the name that your RDMA device plugin gives
            securityContext: &securityContext
              capabilities: {add: [IPC_LOCK]}  # RDMA pins memory
            volumeMounts: &volumeMounts
              - {name: flags, mountPath: /etc/baton}
              - {name: cache, mountPath: /cache}
              - {name: shared-memory, mountPath: /dev/shm}
        volumes: &volumes
          - {name: flags, configMap: {name: baton-flags}}
          - {name: cache, persistentVolumeClaim: {claimName: baton-cache}}
          - {name: shared-memory, emptyDir: {medium: Memory}}
    workerTemplate:
      metadata:
        labels: {app: baton, role: decode-node}
      spec:
        terminationGracePeriodSeconds: 600
        containers:
          - name: worker
            image: baton:0.1.0
            command: [python, -m, launch_server]
            args:
              - --config=/etc/baton/decode.yaml
              - --dist-init-addr=$(LWS_LEADER_ADDRESS):5000
              - --node-rank=$(LWS_WORKER_INDEX)
            env: *env
            envFrom: *envFrom
            startupProbe: *startupProbe
            readinessProbe: *readinessProbe
            livenessProbe: *livenessProbe
            lifecycle: *lifecycle
            resources: *resources
            securityContext: *securityContext
            volumeMounts: *volumeMounts
        volumes: *volumes
