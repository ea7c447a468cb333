//! The split path against transformers in float32, on every instruction set that this machine has.

use baton_engine::Isa;
use baton_tests::{Answer, Ask, Cluster, Model};
use baton_wire::v1::LogprobsOptions;
use serde::Deserialize;

const REFERENCE: &str = include_str!("../../models/reference/smollm2-135m.jsonl");

pub const MEAN_ERROR: f32 = 0.02;
pub const MAX_ERROR: f32 = 0.2;
/// Greedy output may depart from the reference only to a token this close to its best.
const NEAR_TIE: f32 = 0.15;

#[derive(Deserialize)]
struct Case {
    name: String,
    prompt_ids: Vec<u32>,
    output_ids: Vec<u32>,
    /// The five best at each position, best first.
    top_logprobs: Vec<Vec<(u32, f32)>>,
}

impl Case {
    fn ask(&self) -> Ask {
        let ask = Ask::new(self.prompt_ids.clone()).tokens(self.output_ids.len() as u32).until_eos();
        ask.output(|output| output.logprobs = Some(LogprobsOptions::default()))
    }

    /// The error of each chosen token's logprob, as far as the answer follows the reference.
    fn errors(&self, answer: &Answer) -> Vec<f32> {
        let mut errors = Vec::new();
        for (ours, best) in answer.choices[0].logprobs.iter().zip(&self.top_logprobs) {
            let theirs = best.iter().find(|&&(id, logprob)| id == ours.token_id && best[0].1 - logprob <= NEAR_TIE);
            let (id, logprob) = theirs.unwrap_or_else(|| panic!("{}: chose {ours:?} among {best:?}", self.name));
            errors.push((ours.logprob - logprob).abs());
            if *id != best[0].0 {
                return errors;
            }
        }
        assert_eq!(answer.choices[0].ids, self.output_ids, "{}", self.name);
        errors
    }
}

#[tokio::test]
async fn the_reference_prompts_meet_the_accuracy_bounds() {
    let cases: Vec<Case> = REFERENCE.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let asks: Vec<Ask> = cases.iter().map(Case::ask).collect();
    let model = Model::real();
    for isa in Isa::available() {
        let cluster = Cluster::split(&model).await;
        let (_prefill, decode) = cluster.pair(&["--device", "cpu", "--isa", &isa.to_string()]).await;
        let answers = cluster.router.generate_all(&asks).await;

        let errors: Vec<f32> = cases.iter().zip(&answers).flat_map(|(case, answer)| case.errors(answer)).collect();
        let mean = errors.iter().sum::<f32>() / errors.len() as f32;
        let max = errors.iter().copied().fold(0.0, f32::max);
        println!("{isa}: {} tokens, mean error {mean:.4}, largest {max:.4}", errors.len());
        assert!(mean <= MEAN_ERROR && max <= MAX_ERROR);
        assert_eq!(cluster.router.view(&decode).await["device"], format!("cpu/{isa}"));
        assert!(cluster.router.figure(&decode, "/transfer/bytes_received").await > 0);
        cluster.finish().await;
    }
}
