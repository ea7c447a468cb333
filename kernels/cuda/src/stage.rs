//! Packs a model's next matrices into host memory. It makes no call to the driver, so steps go on undisturbed.

use baton_kernels::{HostRoom, MatrixPart, Result, StageOpener, StagedMatrices, Storage, WeightStage, require};

use crate::matrices::{BandSource, HostBands, Matrices, MatrixForm};

struct CudaStage {
    /// The matrices to come must have these bands, since they take the memory and the chosen kernels of the present ones.
    expected: std::vec::IntoIter<Vec<(MatrixForm, usize)>>,
    bands: HostBands,
    room: HostRoom,
}

pub(crate) fn opener(matrices: &Matrices) -> StageOpener {
    let forms = matrices.model_forms();
    Box::new(move |_key| {
        Ok(Box::new(CudaStage {
            expected: forms.clone().into_iter(),
            bands: HostBands(Vec::new()),
            room: HostRoom::default(),
        }))
    })
}

impl WeightStage for CudaStage {
    fn pack(&mut self, parts: &[MatrixPart], storage: Storage) -> Result<()> {
        let sources = BandSource::all(parts, storage)?;
        let forms = sources.iter().map(|source| (source.form, source.order_bytes));
        let is_alike = self.expected.next().is_some_and(|expected| forms.eq(expected));
        require!(is_alike, "a projection is quantized in another way than the one that it would replace");
        for source in sources {
            self.room.take(source.bytes())?;
            let mut band = vec![0; source.bytes()];
            source.pack(|offset, bytes| {
                band[offset..][..bytes.len()].copy_from_slice(bytes);
                Ok(())
            })?;
            self.bands.0.push(band);
        }
        Ok(())
    }

    fn finish(self: Box<Self>, fingerprint: &dyn Fn() -> String) -> Result<(StagedMatrices, String)> {
        require!(self.expected.len() == 0, "{} matrices have no successor", self.expected.len());
        Ok((Box::new(self.bands), fingerprint()))
    }
}
