//! Describes each decoder family by what sets it apart from Llama.

mod chatglm;
mod dbrx;
mod deepseek;
mod deepseek_v4;
mod ernie;
mod family;
mod gemma;
mod gemma4;
mod glm;
mod glm5_next;
mod granite;
mod grok;
mod indexed;
mod lfm2;
mod llama;
mod minimax;
mod mistral;
mod muse;
mod nemotron;
mod openai;
mod phi;
mod qwen;
mod qwen1;
mod qwen4;
mod qwen_hybrid;
mod qwen_vl;
mod settings;
mod spellings;

pub use family::DecoderFamily;
pub use spellings::OwnSpelling;

const MAKERS: &[&[DecoderFamily]] = &[
    llama::FAMILIES,
    chatglm::FAMILIES,
    dbrx::FAMILIES,
    deepseek::FAMILIES,
    deepseek_v4::FAMILIES,
    ernie::FAMILIES,
    gemma::FAMILIES,
    gemma4::FAMILIES,
    glm::FAMILIES,
    glm5_next::FAMILIES,
    granite::FAMILIES,
    grok::FAMILIES,
    indexed::FAMILIES,
    lfm2::FAMILIES,
    minimax::FAMILIES,
    mistral::FAMILIES,
    muse::FAMILIES,
    nemotron::FAMILIES,
    openai::FAMILIES,
    phi::FAMILIES,
    qwen1::FAMILIES,
    qwen::FAMILIES,
    qwen4::FAMILIES,
    qwen_hybrid::FAMILIES,
    qwen_vl::FAMILIES,
];

pub fn all() -> impl Iterator<Item = &'static DecoderFamily> {
    MAKERS.iter().copied().flatten()
}

pub fn find(model_type: &str) -> Option<&'static DecoderFamily> {
    all().find(|family| family.model_type == model_type)
}
