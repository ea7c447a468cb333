//! The flags that say how a model is spread over ranks, and which of them go together.

use anyhow::{Result, ensure};
use baton_engine::{GroupShape, Spread};

#[derive(Clone, Copy, Debug)]
pub struct ShapeFlags {
    pub tp: usize,
    pub pp: usize,
    pub expert_parallel: bool,
    pub dp_attention: bool,
    pub spare_experts: usize,
}

impl ShapeFlags {
    pub fn shape(self) -> Result<GroupShape> {
        let Self { tp, pp, expert_parallel, dp_attention, spare_experts: spares } = self;
        let (spread, flag) = match (dp_attention, expert_parallel) {
            (true, _) => (Spread::Sequences { spares }, Some("--dp-attention")),
            (false, true) => (Spread::Experts { spares }, Some("--expert-parallel")),
            (false, false) => (Spread::Slices, None),
        };
        match flag {
            Some(flag) => ensure!(tp > 1, "{flag} needs --tp N, which says how many ranks share the experts"),
            None => ensure!(spares == 0, "--spare-experts needs --expert-parallel or --dp-attention"),
        }
        ensure!(!dp_attention || pp == 1, "--dp-attention cannot be used with --pp; add ranks with --tp instead");
        Ok(GroupShape { ranks: tp, stages: pp, spread })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_would_do_nothing_or_cannot_work_together_are_named() {
        let plain = ShapeFlags { tp: 4, pp: 1, expert_parallel: false, dp_attention: false, spare_experts: 0 };
        let wide = ShapeFlags { expert_parallel: true, spare_experts: 2, ..plain };
        let spreads = [plain, ShapeFlags { pp: 2, ..wide }, ShapeFlags { dp_attention: true, ..wide }];
        assert_eq!(
            spreads.map(|flags| flags.shape().unwrap().spread),
            [Spread::Slices, Spread::Experts { spares: 2 }, Spread::Sequences { spares: 2 }]
        );
        for (flags, named) in [
            (ShapeFlags { tp: 1, ..wide }, "--expert-parallel needs --tp"),
            (ShapeFlags { tp: 1, dp_attention: true, ..plain }, "--dp-attention needs --tp"),
            (ShapeFlags { spare_experts: 1, ..plain }, "--spare-experts needs"),
            (ShapeFlags { pp: 2, dp_attention: true, ..plain }, "with --pp"),
        ] {
            assert!(flags.shape().unwrap_err().to_string().contains(named), "{named}");
        }
    }
}
