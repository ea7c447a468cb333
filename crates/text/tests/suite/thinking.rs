use baton_text::{OutputOptions, Reasoning, ReasoningFormat, ReasoningRow, ReasoningTable, Tokenizer};

use crate::output::stream;
use crate::{PIECES, SMOL, encode, load};

/// Each format, the mark that opens its reasoning, the mark that closes that, and what comes before the answer's text.
const FORMATS: [(ReasoningFormat, &str, &str, &str); 6] = [
    (ReasoningFormat::Think, "<think>", "</think>", "\n\n"),
    (ReasoningFormat::Mistral, "[THINK]", "[/THINK]", ""),
    (ReasoningFormat::Gemma4, "<|channel>thought", "<channel|>", ""),
    (ReasoningFormat::MinimaxM3, "<mm:think>", "</mm:think>", ""),
    (
        ReasoningFormat::Harmony,
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant",
        "<|channel|>final<|message|>",
    ),
    (ReasoningFormat::Muse, " to=self<|message|>", "<|eom|><|start|>assistant", " to=user<|message|>"),
];

fn row_after<'a>(table: &'a ReasoningTable, ids: &[u32]) -> &'a ReasoningRow {
    ids.iter().fold(&table.rows[0], |row, id| {
        let class = table.classes.binary_search_by_key(id, |&(id, _)| id).map_or(0, |place| table.classes[place].1);
        &table.rows[usize::from(row.next[class as usize])]
    })
}

fn table(format: ReasoningFormat, tokenizer: &Tokenizer) -> ReasoningTable {
    ReasoningTable::new(format, tokenizer, tokenizer.vocab_size() as u32)
}

#[test]
fn every_format_is_followed_and_closed_however_its_marks_are_cut() {
    let tokenizer = load(&SMOL);
    for (format, opener, closer, header) in FORMATS {
        let table = table(format, &tokenizer);
        assert!(table.rows.len() < 256 && table.rows[1].is_inside);
        let text = format!("{opener}a < b.{closer}{header}So {opener} it is");
        let inside = opener.len()..opener.len() + 6 + closer.find("<|start").unwrap_or(closer.len());
        for end in 0..=text.len() {
            let mut ids = [encode(&tokenizer, &text[..end / 2]), encode(&tokenizer, &text[end / 2..end])].concat();
            assert_eq!(row_after(&table, &ids).is_inside, inside.contains(&end), "{format} at {end}");
            if !inside.contains(&end) {
                continue;
            }
            while let Some(id) = row_after(&table, &ids).closing {
                ids.push(id);
            }
            ids.extend(encode(&tokenizer, &format!("{header}Yes")));
            let options = OutputOptions { reasoning: Some(Reasoning { format, open: false }), ..Default::default() };
            let answer = stream(&tokenizer, &ids, &options);
            assert!(
                answer.content == "Yes" && "a < b.".starts_with(&answer.reasoning),
                "{format} at {end}: {answer:?}"
            );
        }
    }
}

#[test]
fn a_mark_with_a_token_of_its_own_is_not_spelled_out() {
    let tokenizer = load(&PIECES);
    let table = table(ReasoningFormat::Mistral, &tokenizer);
    assert_eq!(row_after(&table, &encode(&tokenizer, "[THINK]a[")).closing, tokenizer.token_id("[/THINK]"));
}

#[test]
fn only_a_header_is_kept_from_naming_reasoning_again() {
    let tokenizer = load(&SMOL);
    let (table, analysis) = (table(ReasoningFormat::Harmony, &tokenizer), encode(&tokenizer, "analysis"));
    let opening = |text: &str| row_after(&table, &encode(&tokenizer, text)).opening.clone();
    let thought = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>";
    assert_eq!((opening("<|channel|>"), opening(thought)), (analysis.clone(), analysis));
    assert!(opening(&format!("{thought}final<|message|><|channel|>")).is_empty());
}

#[test]
fn a_raw_prompt_may_stop_inside_its_reasoning() {
    let open = |prompt| ReasoningFormat::Think.after_raw(prompt).map(|reasoning| reasoning.open);
    assert_eq!(
        ["<think>a</think>b", "<think>a</think>b<think>c", "<think></think>"].map(open),
        [Some(false), Some(true), None]
    );
}
