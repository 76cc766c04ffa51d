"""The rest of SGLang 1.0.1's flags, in the form that `Parser.add_foreign` takes.

A flag is needless only if it tunes a part of SGLang that Baton does differently, or picks among SGLang's kernels. One
that changes replies, or turns on a feature that Baton lacks, is refused. `sglang_compat.py` has the common ones.
"""

NOT_INVARIANT = "Baton has no batch-invariant kernels, so rounding depends on the batch"
NO_LORA = "Baton has no LoRA; merge the adapter into the weights"
ONLY_TEXT = "Baton takes only text"

NEEDLESS = {
    # Kernels and graphs.
    "Baton checks its kernels on the device, and chooses among them itself": """
        --moe-runner-backend NAME --fp8-gemm-backend NAME --fp4-gemm-backend NAME --bf16-gemm-backend NAME
        --dsa-prefill-backend NAME --dsa-decode-backend NAME --nsa-prefill-backend NAME --nsa-decode-backend NAME
        --dsa-topk-backend NAME --dsa-paged-mqa-logits-backend NAME --dsv4-attn-backend NAME --dsv4-prefill-backend NAME
        --linear-attn-backend NAME --linear-attn-prefill-backend NAME --linear-attn-decode-backend NAME
        --linear-attn-verify-backend NAME --mamba-backend NAME --speculative-moe-runner-backend NAME
        --speculative-dsa-topk-backend NAME --enable-nvidia-megakernel --enable-amd-monokernel""",
    "--attention-backend chooses for prefill, decode and drafts alike": """
        --prefill-attention-backend NAME --decode-attention-backend NAME --speculative-draft-attention-backend NAME
        --speculative-attention-mode NAME""",
    "it tunes a kernel of SGLang's that Baton does not run": """
        --triton-attention-num-kv-splits N --triton-attention-split-tile-size N --enable-lean-attention
        --flashinfer-mla-disable-ragged --disable-chunked-prefix-cache --dsa-triton-union N
        --enable-dsa-fused-indexer --no-enable-dsa-fused-indexer --enable-flashmla-prefill-token-packing
        --no-enable-flashmla-prefill-token-packing --enable-fused-qk-norm-rope --no-enable-fused-qk-norm-rope
        --enable-fused-moe-sum-all-reduce --flashinfer-mxfp4-moe-precision NAME --flashinfer-a2a-dispatch-type NAME
        --disable-flashinfer-cutlass-moe-fp4-allgather --enable-linear-replayssm --enable-linear-replayssm-spec
        --linear-replayssm-cache-len N --enable-tf32-matmul --no-enable-tf32-matmul""",
    "Baton does not run FlashInfer's autotuner": "--disable-flashinfer-autotune --flashinfer-autotune-skip-ops NAME...",
    "Baton does not use torch.compile": "--torch-compile-max-bs N --enable-torch-compile-debug-mode",
    "it tunes how SGLang captures its graphs": """
        --disable-cuda-graph-padding --enable-cudagraph-gc --cuda-graph-max-seq-len-prefill N
        --cuda-graph-prefill-max-context N --context-bucket N""",
    # Ranks.
    "Baton times NCCL against torch's symmetric memory, and takes the faster all-reduce": """
        --flashinfer-allreduce-fusion-backend NAME --enable-flashinfer-allreduce-fusion
        --enforce-disable-flashinfer-allreduce-fusion --enable-aiter-allreduce-fusion --enable-rocm-allreduce-fusion
        --disable-aiter-allreduce-fusion-in-prefill --disable-aiter-allreduce-fusion-in-decode --enable-symm-mem
        --enable-mscclpp --enable-p2p-check""",
    "NCCL_NVLS_ENABLE=1 in the environment turns NVLS on": "--enable-nccl-nvls",
    "the warm-up runs the collectives too": "--pre-warm-nccl",
    "Baton derives how each layer is sharded and reduced from --tp, --attn-dp-size and --ep": """
        --boundary-reduction NAME --enable-attn-tp-input-scattered --disable-attn-tp-gather --enable-dense-mlp-attn-tp
        --shared-experts-tp-size N --enable-shared-experts-attn-tp --lm-head-vp-size N --enable-tp-lm-head-all-to-all
        --no-enable-tp-lm-head-all-to-all""",
    "a shared expert runs among the routed ones wherever the topology allows": """
        --disable-shared-experts-fusion --enforce-shared-experts-fusion""",
    "Baton sets up the experts' dispatch itself, from --moe-a2a-backend and --deepep-mode": """
        --deepep-config JSON --deepep-v2-mode NAME --deepep-dispatcher-output-dtype NAME
        --speculative-moe-a2a-backend NAME""",
    "Baton has one algorithm for placing experts": "--eplb-algorithm NAME",
    "Baton sums the experts' counts as it goes": "--expert-distribution-recorder-buffer-size N",
    "Baton runs the shared expert while tokens travel, and never splits a batch in two": """
        --enable-two-batch-overlap --enable-single-batch-overlap --tbo-token-distribution-threshold X""",
    "one engine process schedules all ranks": "--enable-dp-attention-local-control-broadcast",
    "a pipeline has a micro-batch for each stage, and chunks of --chunked-prefill-size": """
        --pp-max-micro-batch-size N --pp-async-batch-depth N --enable-dynamic-chunking""",
    "each rank binds itself to its GPU's NUMA node": "--numa-node N...",
    # Memory and scheduling.
    "all kinds of KV cache and recurrent state share one pool, with no fixed split": """
        --swa-full-tokens-ratio X --swa-prefix-tails N --disable-hybrid-swa-memory --mamba-full-memory-ratio X
        --max-mamba-cache-size N --enable-unified-memory --enable-page-major-kv-layout
        --prefill-only-disable-kv-cache""",
    "recurrent state is checkpointed where a prompt ends, and where it parts from a cached one": """
        --mamba-radix-cache-strategy NAME --mamba-scheduler-strategy NAME --mamba-track-interval N
        --mamba-max-states-per-path N --hybrid-cache-checkpoints-level N""",
    "Baton caches prompts and replies alike, and evicts the least recently used": """
        --radix-eviction-policy-config JSON --strip-thinking-cache --disaggregation-decode-radix-cache-prompt-only""",
    "prefill chunks are batched with decoding, and sized to cost the same on all DP ranks": """
        --prefill-decode-interval N --prefill-decode-interval-min-bs N --min-free-slots-delay N --enable-prefill-delayer
        --prefill-delayer-mode NAME --prefill-delayer-max-delay-ms X --prefill-delayer-max-delay-passes N
        --prefill-delayer-token-usage-low-watermark X --prefill-delayer-kv-high-watermark X
        --prefill-delayer-queue-min-ratio X --prefill-delayer-fill-ratio X --prefill-delayer-stall-ticks N
        --prefill-delayer-ttft-ticks N --prefill-delayer-forward-passes-buckets X...
        --prefill-delayer-wait-seconds-buckets X...""",
    "requests are scheduled and preempted by priority and arrival": """
        --retraction-policy NAME --shortest-prefill-aging-factor X --uniboost-gamma X --enable-uniboost-gamma-ada""",
    "it tunes SGLang's own event loops and garbage collection": """
        --scheduler-recv-interval N --num-continuous-decode-steps N --sleep-on-idle --batch-notify-size N
        --load-snapshot-publish-interval N --gc-threshold N... --gc-freeze-on-idle-secs X""",
    "a request asks the store once, and waits as --hicache-storage-prefetch-policy says": """
        --hicache-storage-prefetch-retry-poll-interval N --hicache-storage-prefetch-retry-max-attempts N""",
    "stored pages serve every topology": "--hicache-storage-head-partition N --hicache-storage-layer-partition N",
    "decode samples every token, so none comes from prefill": """
        --disaggregation-decode-first-token-stream NAME --disaggregation-max-top-logprobs-num N""",
    # Speculation.
    "the number of drafts adapts by default": "--speculative-adaptive --speculative-adaptive-config FILE",
    "a draft is kept only if the model samples that very token, so replies never depend on drafts": """
        --speculative-use-rejection-sampling --speculative-use-block-verification""",
    "DSpark's drafts are verified while their confidence is high enough, and their number adapts by the clock": """
        --speculative-dspark-sps-table-path FILE --speculative-dspark-confidence-sts-path FILE
        --speculative-dspark-align-verify-tokens-to-graph-tier""",
    "a draft uses the model's LM head as it is": "--speculative-dspark-lm-head-dtype NAME",
    "n-gram drafts are a chain, from the request's own tokens": """
        --speculative-ngram-min-bfs-breadth N --speculative-ngram-max-bfs-breadth N --speculative-ngram-match-type NAME
        --speculative-ngram-max-trie-depth N --speculative-ngram-capacity N""",
    # Loading and serving.
    "it tunes SGLang's loader, and each of Baton's ranks maps only its own part of the weights": """
        --model-loader-extra-config JSON --weight-loader-disable-mmap --weight-loader-prefetch-checkpoints
        --weight-loader-prefetch-num-threads N --weight-loader-drop-cache-after-load --startup-weight-load-mode NAME
        --engine-info-bootstrap-port N""",
    "released weights always wait in host memory, and a draft's stay on the device": """
        --enable-weights-cpu-backup --enable-draft-weights-cpu-backup""",
    "Baton always loads only the text model": "--disable-multimodal --language-only --language-model-only",
    "one front end serves all requests, with the tokenizers library on threads": """
        --tokenizer-backend NAME --detokenizer-worker-num N --enable-http-worker-reuseport
        --enable-dynamic-batch-tokenizer --dynamic-batch-tokenizer-batch-size N
        --dynamic-batch-tokenizer-batch-timeout X --enable-tokenizer-batch-encode --disable-tokenizer-batch-decode""",
    "responses are stored by default, within --response-store-size": "--enable-response-store",
    "each request of a diffusion model always goes at its own pace": "--dllm-fdfo --no-dllm-fdfo",
    "/metrics always covers all ranks": "--enable-metrics-for-all-schedulers",
    "--log-requests has one level, with sizes and parameters but no text": "--log-requests-level N",
    "it turns off something that Baton does not have": """
        --no-allow-local-media-files --no-allow-private-media-hosts --no-mm-enable-dp-encoder
        --no-ple-offload-embedding --no-enable-decoder-swa-bounded-replay --no-experts-shared-outer-loras
        --no-lora-strict-loading --no-dcp-replicate-q-proj --no-enable-megamoe-for-layernorm-sp
        --no-speculative-enable-w4a4-mxfp4-megamoe""",
}

REFUSED = {
    # Models and inputs.
    ONLY_TEXT: """
        --mm-attention-backend NAME --mm-process-config JSON --mm-processor-worker-num N --mm-io-worker-num N
        --mm-enable-dp-encoder --mm-feature-transport NAME --mm-preprocess-cache-size-mb N
        --mm-global-cache-backend NAME --enable-mm-global-cache --enable-prefix-mm-cache
        --enable-broadcast-mm-inputs-process --enable-token-space-processor --enable-precise-embedding-interpolation
        --limit-mm-data-per-request JSON --trust-mm-content-hashes --image-processor-backend NAME
        --allowed-media-domains NAME... --allowed-local-media-paths PATH... --allow-private-media-hosts
        --allow-local-media-files --media-url-max-file-size-mb N --media-url-timeout X --asr-max-buffer-seconds N
        --asr-max-concurrent-sessions N --uocr-doc-split --uocr-doc-page-window N --uocr-max-page-tokens N""",
    "Baton takes only text, so it has no encoder workers": """
        --encoder-only --encoder-urls URL... --encoder-register-urls URL... --encoder-transfer-backend NAME
        --encoder-bootstrap-port N --enable-adaptive-dispatch-to-encoder""",
    "Baton has no models that make images or video": "--model-type=auto,llm",
    "Baton has no models with n-gram tables": """
        --engram-config JSON --enable-hi-engram --hi-engram-config JSON --ple-offload-embedding
        --ple-offload-backend NAME --ple-offload-dir PATH""",
    "Baton has no looped layers": """
        --training-free-loop JSON --inkling2-loop-num-passes N --inkling2-loop-share-cache""",
    "it is for a family of models that Baton lacks": """
        --enable-encoder-swa-bounded-replay --enable-decoder-swa-bounded-replay --enable-flashindexer
        --qsa-indexer-dtype NAME --enable-scattered-sconv --inkling2-tool-call-author-name-mode NAME""",
    "Baton has only its own model code, which reads config.json": """
        --model-impl=auto,sglang --model-config-parser=auto,hf --decrypted-config-file FILE
        --decrypted-draft-config-file FILE""",
    "Baton runs on neither Ascend nor MLX": """
        --fuseep-mode N --moe-ascend-ops-config JSON --c128-page-size N --indexer-kv-cache-dtype NAME
        --mlx-enable-sampling""",
    NO_LORA: """
        --max-lora-rank N --lora-target-modules NAME... --max-device-loras N --max-loras-per-batch N --max-host-loras N
        --max-loaded-loras N --device-lora-eviction-policy NAME --lora-eviction-policy NAME --lora-backend NAME
        --max-lora-chunk-size N --enable-lora-overlap-loading --experts-shared-outer-loras --lora-use-virtual-experts
        --lora-strict-loading --lora-drain-wait-threshold X""",
    # Precision.
    NOT_INVARIANT: "--rl-on-policy-target NAME",
    "Baton has no fp32 head for a 16-bit model": "--enable-fp32-lm-head",
    "Baton has no FP4 indexer": "--enable-deepseek-v4-fp4-indexer --enable-fp4-indexer --enable-dsa-fp4-indexer",
    "Baton has no FP4 KV cache": "--prefill-kv-cache-dequant-dtype=auto",
    "Baton has no W4A4 kernels for MXFP4 experts": """
        --enable-w4a4-mxfp4-megamoe --speculative-enable-w4a4-mxfp4-megamoe""",
    "Baton has no quantized all-reduce": "--enable-quant-communications",
    "Baton has no INT8 or stochastically rounded recurrent state": """
        --enable-int8-mamba-checkpoint --int8-mamba-ckpt-size N --enable-mamba-cache-stochastic-rounding
        --mamba-cache-philox-rounds N""",
    "Baton has no calibration, and takes scales only from the checkpoint": """
        --quantization-param-path FILE --quantize-and-serve --modelopt-quant NAME --modelopt-export-path PATH
        --modelopt-checkpoint-restore-path PATH --modelopt-checkpoint-save-path PATH --rl-quant-profile FILE""",
    # Ranks.
    "Baton has no context parallelism": """
        --dcp-size=1 --decode-context-parallel-size=1 --attn-cp-size=1 --attention-context-parallel-size=1
        --dcp-comm-backend NAME --dcp-replicate-q-proj --enable-prefill-cp --cp-strategy NAME --cp-kv-layout NAME
        --enable-cp-decode-attn-tp --enable-dsa-cache-layer-split --enable-kv-cache-sharding""",
    "Baton has no sequence parallelism": """
        --enable-layernorm-sp --layernorm-sp-min-tokens N --enable-megamoe-for-layernorm-sp""",
    "Baton has no data parallelism of experts or of distributed weights": """
        --moe-dp-size=1 --moe-data-parallel-size=1 --dwdp-size=1 --dense-dwdp-size=1 --kda-dwdp-size=1
        --shared-experts-dwdp-size=1""",
    "Baton runs a shared expert on the rank that has the token": "--enable-waterfill",
    "Baton has no elastic expert parallelism": """
        --elastic-ep-backend=none --elastic-ep-initial-size N --elastic-ep-join-mode NAME
        --elastic-ep-join-rank-offset N --elastic-ep-scale-timeout X --elastic-ep-retiree-lifecycle NAME
        --elastic-ep-reuse-cuda-graph --enable-elastic-expert-backup --max-ep-size N --mooncake-ib-device NAME""",
    "Baton has no launcher but its own": "--use-ray --gated-launch-port N",
    # Memory and loading.
    "Baton has no offloading of weights": """
        --cpu-offload-gb=0 --offload-group-size=-1 --offload-num-in-group N --offload-prefetch-step N
        --offload-mode NAME --enable-paged-experts --paged-experts-num-resident NUMBER --paged-experts-enable-disk
        --paged-experts-host-memory-gb X --kt-weight-path PATH --kt-method NAME --kt-cpuinfer N --kt-threadpool-count N
        --kt-num-gpu-experts N --kt-max-deferred-experts-per-token N""",
    "Baton has no external caches but those of --hicache-storage-backend, behind a host tier": """
        --enable-lmcache --lmcache-config-file FILE --enable-flexkv --flexkv-config-file FILE --radix-cache-backend NAME
        --enable-unified-cache-external-linker --unified-cache-external-linker-backend NAME
        --unified-cache-external-linker-config JSON --enable-linker-mla-dedup --hicache-host-memory-mode=cache""",
    "Baton has no such bound on the host tier; give --hicache-size": "--hicache-host-memory-fraction X",
    "Baton takes the store's folder as file_storage_path in --hicache-storage-backend-extra-config": """
        --file-storage-path PATH""",
    "Baton has no source of weights at start-up but a checkpoint": """
        --custom-weight-loader NAME... --remote-instance-weight-loader-backend NAME
        --remote-instance-weight-loader-seed-instance-ip HOST
        --remote-instance-weight-loader-seed-instance-service-port N
        --remote-instance-weight-loader-send-weights-group-ports JSON
        --remote-instance-weight-loader-start-seed-via-transfer-engine --modelexpress-config JSON
        --checkpoint-engine-wait-weights-before-ready --weight-cache-mode=off --weight-cache-socket PATH
        --weight-cache-timeout N --weight-cache-transport NAME""",
    "Baton neither verifies a checkpoint against a list of checksums nor deletes it": """
        --model-checksum FILE --delete-ckpt-after-loading""",
    "Baton has no snapshots of its graphs or its processes": """
        --cuda-graph-persistence NAME --cuda-graph-persistence-config FILE --checkpoint-prepare-on-startup""",
    # Speculation.
    "Baton has no DFly, Domino or UNO drafter": """
        --speculative-dfly-block-size N --speculative-domino-candidate-pool-size N --uno-lora-path PATH""",
    "Baton has no lossy acceptance of drafts": """
        --speculative-accept-threshold-single=1,1.0 --speculative-accept-threshold-acc=1,1.0""",
    "Baton has no such setting for the draft alone": """
        --speculative-draft-model-revision=main --speculative-draft-load-format NAME
        --speculative-draft-model-quantization NAME --speculative-draft-kv-cache-dtype NAME --speculative-token-map FILE
        --speculative-draft-window-size N --speculative-draft-sink-size N""",
    "Baton drafts with only the first multi-token-prediction layer": "--enable-multi-layer-eagle",
    "Baton has no corpus for n-gram drafts": """
        --speculative-ngram-external-corpus-path FILE --speculative-ngram-external-corpus-max-tokens N
        --speculative-ngram-external-sam-budget N""",
    "Baton has no separate workers for drafts": """
        --decoupled-spec-role=null --decoupled-spec-rank N --decoupled-spec-bind-endpoint URL
        --decoupled-spec-connect-endpoints URL... --spec-trace-dir PATH""",
    # Requests and replies.
    "Baton has one limit on running requests; give the lower number to --max-running-requests": """
        --max-running-requests-cap N""",
    "Baton has no server-wide rules for priorities; give each request its own": """
        --default-priority-value=0 --abort-on-priority-when-disabled""",
    "Baton has no sessions": "--enable-streaming-session --enable-session-radix-cache",
    "Baton has no watermarks": "--enable-watermark --watermark-algorithm NAME --watermark-config JSON",
    "Baton has no multi-item scoring": "--enable-mis",
    "Baton has no hosted tools": "--tool-server URL",
    "Baton runs no code or template that a request or a flag brings": """
        --enable-custom-logit-processor --trust-request-chat-template --forward-hooks JSON --warmups NAME""",
    "Baton returns no hidden states, routing choices, sampling masks or per-token weight versions": """
        --enable-return-hidden-states --return-hidden-states-mode NAME --enable-return-aux-hidden-states
        --return-aux-hidden-state-layer-ids N... --enable-return-routed-experts --enable-return-indexer-topk
        --sampling-mask-max-tokens N --enable-prefill-weight-versions""",
    "Baton has no server-wide switch that adds fields to replies": """
        --return-input-ids --return-output-ids --stream-response-default-include-usage""",
    "Baton's embeddings always have unit length": "--disable-normalize-embedding",
    "Baton has no filter on the tokens of reasoning": "--enable-strict-thinking",
    "Baton has no setting for the white space in constrained JSON": """
        --constrained-json-whitespace-pattern REGEX --constrained-json-disable-any-whitespace
        --constrained-json-max-whitespace-cnt N""",
    "Baton has no choice of templates but --chat-template": "--hf-chat-template-name NAME --completion-template NAME",
    "Baton has no TLS, HTTP/2 or path prefix; put a proxy in front": """
        --ssl-keyfile FILE --ssl-certfile FILE --ssl-ca-certs FILE --ssl-keyfile-password TEXT --enable-ssl-refresh
        --enable-http2 --http2-max-concurrent-streams N --http2-initial-connection-window-size N
        --fastapi-root-path PATH""",
    "Baton has no gRPC server": """
        --grpc-mode --grpc-port N --grpc-response-timeout-secs N --sidecar NAME --sidecar-args JSON""",
    # Logs and metrics.
    "Baton's metrics have fixed labels and buckets": """
        --extra-metric-labels JSON --tokenizer-metrics-custom-labels-header NAME
        --tokenizer-metrics-allowed-custom-labels NAME... --bucket-time-to-first-token X...
        --bucket-inter-token-latency X... --bucket-e2e-request-latency X... --prompt-tokens-buckets RULE...
        --generation-tokens-buckets RULE...""",
    "Baton has no such metrics, and exports its own only at /metrics": """
        --enable-mfu-metrics --enable-forward-pass-metrics --forward-pass-metrics-worker-id NAME
        --forward-pass-metrics-ipc-name NAME --load-publish-endpoint=off --export-metrics-to-file
        --export-metrics-to-file-dir PATH --expert-balancedness-report-mode=off""",
    "Baton has one log, as text on stderr, and one kind of trace": """
        --log-requests-format=text --log-requests-target PATH... --uvicorn-access-log-exclude-prefixes PATH...
        --trace-modules=request""",
    "Baton takes the name in its traces from the variable OTEL_SERVICE_NAME": "--otlp-service-name NAME",
    "Baton has none of SGLang's debugging aids": """
        --crash-dump-folder PATH --soft-watchdog-timeout X --gc-warning-threshold-secs X --log-schedule-decisions
        --debug-cuda-graph --enable-profile-cuda-graph --enable-layerwise-nvtx-marker --kv-canary=none
        --kv-canary-real-data=none --kv-canary-sweep-interval N --debug-tensor-dump-output-folder PATH
        --debug-tensor-dump-layers N... --debug-tensor-dump-input-file FILE --msprobe-dump-config FILE""",
}
