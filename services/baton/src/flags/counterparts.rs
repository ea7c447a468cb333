//! What to tell someone who types a flag of vLLM or SGLang. These are hints, not aliases: few mean exactly the same.

const COUNTERPARTS: [(&[&str], &str); 25] = [
    (&["tensor-parallel-size", "tp-size"], "tp"),
    (&["pipeline-parallel-size", "pp-size"], "pp"),
    (&["nnodes"], "group-hosts"),
    (&["node-rank"], "group-index"),
    (&["dist-init-addr", "master-addr"], "group-leader"),
    (&["context-length"], "max-model-len"),
    (&["max-num-seqs", "max-running-requests"], "max-running"),
    (&["max-queued-requests"], "max-waiting"),
    (&["max-num-batched-tokens", "chunked-prefill-size"], "max-prefill-tokens"),
    (&["max-total-tokens"], "kv-tokens"),
    (&["gpu-memory-utilization", "mem-fraction-static", "kv-cache-memory-bytes"], "kv-memory"),
    (&["enable-hierarchical-cache", "hicache-size"], "cache-host-memory"),
    (&["quantization"], "quantize"),
    (&["enable-lora", "lora-modules", "lora-paths"], "adapters"),
    (&["speculative-config", "speculative-algorithm", "speculative-draft-model-path"], "speculate"),
    (&["disaggregation-mode"], "role"),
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

/// Baton's flag for the job of `foreign`. Both are without their dashes.
pub fn flag(foreign: &str) -> Option<&'static str> {
    COUNTERPARTS.iter().find(|(names, _)| names.contains(&foreign)).map(|&(_, ours)| ours)
}

/// What to do in place of `--foreign`, in a command that serves a model.
pub fn advice(foreign: &str) -> Option<&'static str> {
    Some(match foreign {
        "model" | "model-path" => "give the model with no flag, as in `baton serve MODEL`",
        "trust-remote-code" => "leave it out: Baton runs no code from a checkpoint",
        "dtype" | "kv-cache-dtype" => "leave it out: weights keep the checkpoint's type, and KV is bfloat16",
        "enable-prefix-caching" | "enable-chunked-prefill" | "enable-auto-tool-choice" => {
            "leave it out: that is always on"
        }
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
        for (foreign, ours) in COUNTERPARTS {
            assert!(exists(ours) && !foreign.iter().copied().any(exists), "{ours}");
        }
    }
}
