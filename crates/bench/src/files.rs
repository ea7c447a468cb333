//! Reads and writes the files that flags name.

use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Checks the output paths, so that a mistake is found before a long run and not after it.
pub(crate) fn check_outputs(json: Option<&Path>, plot: Option<&Path>) -> Result<()> {
    ensure!(plot.is_none_or(|path| path.extension().is_some_and(|e| e == "svg")), "--plot must end in .svg");
    for path in json.into_iter().chain(plot) {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        ensure!(folder.is_dir(), "cannot write {}: there is no folder {}", path.display(), folder.display());
    }
    Ok(())
}

pub(crate) fn write(path: &Path, text: String) -> Result<()> {
    std::fs::write(path, text + "\n").with_context(|| format!("cannot write {}", path.display()))
}

/// Reads a UTF-8 file, less the byte order mark that Windows tools add.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.with_context(|| format!("{} is not UTF-8 text; unpack it or save it as UTF-8", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
