//! The flags of vLLM and SGLang. Counterparts are hints, not aliases: few mean exactly the same.

const COUNTERPARTS: &[(&[&str], &str)] = &[
    (&["tensor-parallel-size", "tp-size"], "tp"),
    (&["pipeline-parallel-size", "pp-size"], "pp"),
    (&["enable-expert-parallel", "expert-parallel-size", "ep-size", "ep"], "expert-parallel"),
    (&["enable-dp-attention"], "dp-attention"),
    (&["enable-eplb", "eplb-config", "ep-num-redundant-experts", "num-redundant-experts"], "spare-experts"),
    (&["nnodes"], "group-hosts"),
    (&["node-rank"], "group-index"),
    (&["dist-init-addr", "master-addr"], "group-leader"),
    (&["context-length"], "max-model-len"),
    (&["max-num-seqs", "max-running-requests"], "max-running"),
    (&["max-queued-requests"], "max-waiting"),
    (&["max-num-batched-tokens", "chunked-prefill-size"], "max-prefill-tokens"),
    (&["max-total-tokens"], "kv-tokens"),
    (&["kv-cache-memory-bytes"], "kv-memory"),
    (&["enable-hierarchical-cache", "hicache-size", "hicache-ratio", "kv-offloading-size"], "cache-host-memory"),
    (&["hicache-write-policy"], "cache-write"),
    (&["lora-modules", "lora-paths"], "adapters"),
    (&["num-speculative-tokens", "speculative-num-draft-tokens"], "speculate-tokens"),
    (&["otlp-traces-endpoint"], "otlp-endpoint"),
    (&["generation-config"], "override-generation-config"),
    (&["allowed-origins"], "allow-origins"),
    (&["allowed-media-domains"], "allow-image-hosts"),
    (&["speculative-config", "speculative-algorithm", "speculative-draft-model-path"], "speculate"),
    (&["disaggregation-mode", "encoder-only", "mm-encoder-only"], "role"),
    (&["disaggregation-bootstrap-port"], "bootstrap-port"),
    (&["disaggregation-transfer-backend", "kv-transfer-config"], "transport"),
    (&["disaggregation-ib-device"], "rdma-devices"),
    (&["skip-tokenizer-init"], "tokens-only"),
    (&["admin-api-key"], "admin-key"),
    (&["ssl-certfile"], "tls-cert"),
    (&["ssl-keyfile"], "tls-key"),
    (&["num-prompts"], "requests"),
    (&["request-rate"], "rate"),
    (&["max-concurrency"], "concurrency"),
];

/// Baton's flag that does what `foreign` does. Both are without their dashes.
pub fn flag(foreign: &str) -> Option<&'static str> {
    COUNTERPARTS.iter().find(|(names, _)| names.contains(&foreign)).map(|&(_, ours)| ours)
}

/// The values with which another server's flag changes no answer, and asks for nothing that Baton would not do anyway.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Harmless {
    Switch,
    Always,
    With(&'static [&'static str]),
}

impl Harmless {
    pub fn with(self, value: Option<&str>) -> bool {
        match self {
            Self::Switch | Self::Always => true,
            Self::With(values) => value.is_some_and(|value| values.contains(&value)),
        }
    }
}

pub fn harmless(foreign: &str) -> Option<Harmless> {
    Some(match foreign {
        // Baton always does these.
        "enable-prefix-caching"
        | "enable-chunked-prefill"
        | "enable-mixed-chunk"
        | "enable-auto-tool-choice"
        | "enable-lora"
        | "enable-metrics"
        | "enable-cache-report"
        | "enable-prompt-tokens-details"
        | "enable-request-id-headers"
        | "enable-deterministic-inference"
        | "enable-log-requests"
        | "log-requests" => Harmless::Switch,
        // Baton runs no code from a checkpoint, and refuses one that needs any.
        "trust-remote-code" => Harmless::Switch,
        // These tune parts that Baton does not have.
        "enforce-eager"
        | "no-enforce-eager"
        | "disable-frontend-multiprocessing"
        | "disable-cuda-graph"
        | "enable-torch-compile"
        | "disable-custom-all-reduce"
        | "enable-p2p-check"
        | "async-scheduling"
        | "disable-overlap-schedule"
        | "skip-server-warmup"
        | "disable-log-requests"
        | "no-enable-log-requests"
        | "disable-log-stats"
        | "disable-uvicorn-access-log" => Harmless::Switch,
        "attention-backend"
        | "sampling-backend"
        | "grammar-backend"
        | "guided-decoding-backend"
        | "distributed-executor-backend"
        | "compilation-config"
        | "cuda-graph-max-bs"
        | "max-seq-len-to-capture"
        | "block-size"
        | "page-size"
        | "swap-space"
        | "scheduling-policy"
        | "schedule-policy"
        | "max-loras"
        | "max-loras-per-batch"
        | "max-lora-rank"
        | "uvicorn-log-level"
        | "log-level-http" => Harmless::Always,
        "dtype" | "kv-cache-dtype" => Harmless::With(&["auto", "bfloat16", "bf16"]),
        "task" | "runner" => Harmless::With(&["auto", "generate"]),
        "load-format" => Harmless::With(&["auto", "safetensors"]),
        "tokenizer-mode" | "generation-config" | "model-impl" => Harmless::With(&["auto"]),
        "data-parallel-size" | "dp-size" | "dp" => Harmless::With(&["1"]),
        _ => return None,
    })
}

/// What to do in place of `--foreign` in a server's command, where naming one flag is not enough.
pub fn advice(foreign: &str) -> Option<&'static str> {
    Some(match foreign {
        "model" | "model-path" => "give the model with no flag, as in `baton serve MODEL`",
        "dtype" => "leave it out: weights keep the checkpoint's type",
        "kv-cache-dtype" => "use '--kv-type fp8', which is E4M3 with a scale for each token and head",
        "quantization" | "q" => "a quantized checkpoint needs no flag; '--quantize int8' quantizes any other",
        "gpu-memory-utilization" | "mem-fraction-static" => {
            "leave it out for a pool of 90% of the free memory, or give the pool's size, as in '--kv-memory 40GiB'"
        }
        "data-parallel-size" | "dp-size" | "dp" => {
            "start more workers, as in `baton serve --prefill 0 --decode 0 --both 4`; for ones that share experts, \
             use '--tp 4 --dp-attention'"
        }
        "no-enable-prefix-caching" | "disable-radix-cache" => {
            "the cache is always on, and changes no answer; a request's `cache_salt` keeps its prompt apart"
        }
        "hf-overrides" | "json-model-override-args" | "rope-scaling" => "edit config.json in a copy of the model",
        "tokenizer" | "tokenizer-path" | "tokenizer-mode" => "Baton reads the tokenizer.json in the model's folder",
        "load-format" => "Baton loads only safetensors",
        "download-dir" => "set the variable HF_HUB_CACHE",
        "seed" | "random-seed" => "give a `seed` in each request",
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_hint_leads_from_no_flag_to_a_real_one() {
        let command = crate::command();
        let exists = |name| command.get_subcommands().any(|subcommand| super::super::has_flag(subcommand, name));
        for &(foreign, ours) in COUNTERPARTS {
            assert!(exists(ours) && !foreign.iter().copied().any(exists), "{ours}");
        }
    }
}
