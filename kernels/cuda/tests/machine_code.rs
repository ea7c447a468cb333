//! Checks what can be seen of the kernels' speed without a GPU: the instructions that NVIDIA's compiler makes of them.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::Command;

use baton_cuda::CompiledUnit;

use crate::gpu::options;

/// Returns each kernel's instructions and labels, a line each.
fn disassemble(unit: &CompiledUnit) -> BTreeMap<String, Vec<String>> {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(&unit.cubin).unwrap();
    let output = Command::new(baton_cuda_stand_in::nvdisasm()).arg("--print-code").arg(file.path()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let text = String::from_utf8(output.stdout).unwrap();
    let kernel = |section: &str| {
        let (name, code) = section.split_once(":\n").unwrap();
        (name.to_owned(), code.lines().map(|line| line.split("*/").nth(1).unwrap_or(line).trim().to_owned()).collect())
    };
    text.split("\n.text.").skip(1).map(kernel).collect()
}

fn count(code: &[String], opcode: &str) -> usize {
    code.iter().filter(|line| line.split_whitespace().take(2).any(|word| word.starts_with(opcode))).count()
}

/// Returns the shortest loop that both starts copies and multiplies.
fn hot_loop(code: &[String]) -> Option<&[String]> {
    let loops = code.iter().enumerate().filter(|(_, line)| line.contains("BRA")).filter_map(|(end, line)| {
        let label = format!("{}:", line.split_once("`(")?.1.split_once(')')?.0);
        Some(&code[code[..end].iter().position(|line| *line == label)?..=end])
    });
    loops.filter(|body| count(body, "LDGSTS") > 0 && count(body, "HMMA") > 0).min_by_key(|body| body.len())
}

fn check_hot_loop(name: &str, code: &[String]) -> Result<(), String> {
    let body = hot_loop(code).ok_or("no loop has both LDGSTS and HMMA")?;
    let copies: Vec<_> = body.iter().filter(|line| line.contains("LDGSTS")).collect();
    // The copies that may still be running when the loop goes on are at least those that it started since its wait.
    let waits: Vec<_> = body.iter().filter(|line| line.contains("DEPBAR.LE SB0")).collect();
    let has_deep_ring = name.starts_with("matmul") || name.ends_with("_64") || name.ends_with("_128");
    let checks = [
        (copies.iter().all(|line| line.contains(".128")), "a copy is narrower than 16 bytes"),
        (copies.len() >= 4, "fewer than four copies are in flight"),
        (
            !has_deep_ring || (!waits.is_empty() && waits.iter().all(|line| !line.contains("0x0"))),
            "it waits for all copies",
        ),
        (count(body, "LDSM") > 0, "it has no LDSM"),
        (
            body.iter().all(|line| !line.contains("HMMA") || line.contains("HMMA.16816.F32.BF16")),
            "an HMMA is of another kind",
        ),
        (count(body, "LD.") + count(body, "STG") == 0, "it has generic loads, or stores to global memory"),
    ];
    checks.into_iter().try_for_each(|(holds, problem)| if holds { Ok(()) } else { Err(problem.into()) })
}

fn check(units: &[CompiledUnit]) {
    let kernels: BTreeMap<_, _> = units.iter().flat_map(disassemble).collect();
    let is_variant =
        |name: &str| (name.starts_with("matmul_") || name.starts_with("attend_")) && !name.ends_with("defining");
    assert_eq!(kernels.keys().filter(|name| is_variant(name)).count(), 45);
    let mut problems = Vec::new();
    for (name, code) in &kernels {
        if count(code, "STL") + count(code, "LDL") > 0 {
            problems.push(format!("{name} spills"));
        }
        let problem = is_variant(name).then(|| check_hot_loop(name, code).err()).flatten();
        problems.extend(problem.map(|problem| format!("{name}: {problem}")));
    }
    for name in ["normalize", "add_normalized", "activate", "rotate_and_store", "move_rows"] {
        if count(&kernels[name], "LDG.E.128") == 0 || count(&kernels[name], "STG.E.128") == 0 {
            problems.push(format!("{name} has no 16-byte loads or stores"));
        }
    }
    assert!(problems.is_empty(), "{problems:#?}");
    assert!(check_hot_loop("matmul_defining", &kernels["matmul_defining"]).is_err(), "the checks pass anything");
}

#[test]
fn sm_90_is_pipelined_and_the_compiler_reports_no_spill() {
    options();
    let units = baton_cuda::compile(90).unwrap();
    for CompiledUnit { log, .. } in &units {
        let kernels = log.matches("for 'sm_90'").count();
        let clean = log.matches(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads").count();
        assert!(kernels >= 5 && clean == kernels && !log.contains("warning"), "{log}");
    }
    check(&units);
}

#[test]
#[ignore = "compiles every kernel four more times; `.ci/run other_gpus` runs it"]
fn other_gpus_are_pipelined_without_spills() {
    for capability in [80, 89, 100, 120] {
        println!("sm_{capability}");
        check(&baton_cuda::cached(capability, options().cache.as_deref()).unwrap());
    }
}
