//! The child process, which does one task after another. The router watches it and sets its limits.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::{fs, process, thread};

use baton_media::VideoProcessor;
use baton_text::{Chat, ChatTemplate, Constraint, Error, GrammarEngine, Result, TextFiles};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Serialize;

use super::ffmpeg::{Announce, refusal};
use super::task::{ChatTask, PROGRAM_MARK, RenderedChat, SandboxTask};
use super::{audio, video};

/// The stack is no larger than that of a worker's threads, so that a grammar whose masks fit here also fits there.
pub const STACK_BYTES: usize = 2 << 20;
/// The exit status after a panic.
pub const PANICKED: i32 = 101;
/// The router has paid for a chat in proportion to its size, so a template may grow it by this factor at most, plus
/// `MAX_ADDED_BYTES`.
const MAX_GROWTH: usize = 4;
const MAX_ADDED_BYTES: usize = 1 << 20;

/// Runs the child until the router goes away. Its standard input is a socket to the router.
pub fn run_child() -> ! {
    // If the router ended before this call, the socket is closed, which ends the child too.
    let _ = set_parent_process_death_signal(Some(Signal::KILL));
    let _ = rustix::thread::set_name(c"baton-sandbox");
    // If the machine runs out of memory, the kernel should kill this process first.
    let _ = fs::write("/proc/self/oom_score_adj", "1000");
    let serve = || serve(&io::stdin().as_fd().try_clone_to_owned()?.into());
    let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(serve);
    process::exit(if thread.is_ok_and(|thread| thread.join().is_err()) { PANICKED } else { 0 })
}

fn serve(socket: &UnixStream) -> io::Result<()> {
    let (mut input, mut output) = (BufReader::new(socket), BufWriter::new(socket));
    let mut models = HashMap::new();
    // If the router has gone, writing the reply fails too.
    let announce = |program: u32| {
        let mut socket = socket;
        let _ = socket.write_all(&(program | PROGRAM_MARK).to_be_bytes());
    };
    loop {
        let reply = answer(&mut input, &mut models, &announce)?;
        output.write_all(&(reply.len() as u32).to_be_bytes())?;
        output.write_all(&reply)?;
        output.flush()?;
    }
}

fn read_frame(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    input.read_exact(&mut length)?;
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    input.read_exact(&mut frame).map(|()| frame)
}

fn reply(result: Result<impl Serialize>) -> Vec<u8> {
    serde_json::to_vec(&result).expect("a reply has only string keys")
}

fn answer(input: &mut impl Read, models: &mut HashMap<u64, ChildModel>, announce: Announce) -> io::Result<Vec<u8>> {
    let frame = read_frame(input)?;
    // A schema that came as a string may be nested to the very limit of JSON, and the task adds some levels.
    let Ok(task) = serde_json::from_slice(&frame) else {
        return Ok(reply(Err::<(), _>(Error::Grammar("it is nested too deeply".into()))));
    };
    let task_bytes = frame.len();
    drop(frame);
    Ok(match task {
        SandboxTask::Load { model, files, template, vocab_size, eos_ids } => {
            let files = files.into_iter().map(|name| Ok((name, read_frame(input)?))).collect::<io::Result<Vec<_>>>()?;
            models.insert(model, ChildModel::load(TextFiles::from_pieces(files), template, vocab_size, &eos_ids));
            reply(Ok(()))
        }
        SandboxTask::Render { model, chat } => {
            reply(at_most(MAX_GROWTH * task_bytes + MAX_ADDED_BYTES, models[&model].render(chat)))
        }
        SandboxTask::Compile { model, spec } => {
            reply(models[&model].grammars.as_ref().map_err(Clone::clone).and_then(|it| it.compile_and_try(&spec)))
        }
        SandboxTask::Encode { model, encoding } => {
            let text = String::from_utf8(read_frame(input)?).map_err(io::Error::other)?;
            reply(models[&model].files.tokenizer().and_then(|tokenizer| encoding.apply(&tokenizer, &text)))
        }
        SandboxTask::Measure => reply(baton_media::measure(&read_frame(input)?).map_err(refusal)),
        SandboxTask::Video { model, video } => {
            let (file, files) = (read_frame(input)?, &models[&model].files);
            let processor = VideoProcessor::from_files(|name| files.get(name)).ok().flatten();
            let processor = processor.ok_or_else(|| refusal("this model takes no video"));
            reply(processor.and_then(|processor| video::decode(&processor, &video, &file, announce)))
        }
        SandboxTask::Audio { rate, most_samples } => {
            reply(audio::decode(&read_frame(input)?, rate, most_samples, announce))
        }
    })
}

fn at_most(limit: usize, rendered: Result<RenderedChat>) -> Result<RenderedChat> {
    // A template can also write into the message of an error.
    if rendered.as_ref().map_or_else(|error| error.to_string().len(), |chat| chat.prompt.text.len()) > limit {
        return Err(Error::Template(format!("it writes more than the {limit} bytes that this chat may become")));
    }
    rendered
}

struct ChildModel {
    files: TextFiles,
    grammars: Result<GrammarEngine>,
    /// The source of a template to use in place of the model's own.
    replacement: Option<String>,
    template: OnceCell<Result<Option<ChatTemplate>>>,
}

impl ChildModel {
    fn load(files: TextFiles, replacement: Option<String>, vocab_size: usize, eos_ids: &[u32]) -> Self {
        let grammars = GrammarEngine::new(&files, vocab_size, eos_ids);
        if let (Ok(engine), true) = (&grammars, files.has_tokenizer()) {
            // This builds the tokenizer and the tables, which must not count against the limits of a request.
            let _ = engine.compile(&Constraint::JsonObject.into());
        }
        Self { files, grammars, replacement, template: OnceCell::new() }
    }

    fn template(&self, own: Option<&str>) -> Result<ChatTemplate> {
        let refusal = |field: &str, reason| Error::Message { field: field.into(), reason };
        if let Some(source) = own {
            let parsed = ChatTemplate::from_source(source, &self.files);
            return parsed.map_err(|error| refusal("chat_template", error.to_string()));
        }
        let parse = || match &self.replacement {
            Some(source) => ChatTemplate::from_source(source, &self.files).map(Some),
            None => ChatTemplate::from_files(&self.files),
        };
        let missing = "this model has no chat template; give a Jinja file with --chat-template FILE";
        self.template.get_or_init(parse).clone()?.ok_or_else(|| refusal("messages", missing.into()))
    }

    fn render(&self, task: ChatTask) -> Result<RenderedChat> {
        let template = self.template(task.template.as_deref())?;
        let chat = Chat {
            messages: &task.messages,
            tools: &task.tools,
            add_generation_prompt: task.add_generation_prompt,
            continue_final_message: task.continue_final_message,
            kwargs: Some(&task.variables),
        };
        Ok(RenderedChat {
            prompt: template.render(&chat)?,
            tool_format: template.tool_format(&chat),
            reasoning_format: template.reasoning_format(),
            ignores_tools: task.check_tools && template.ignores_tools(&chat),
        })
    }
}
