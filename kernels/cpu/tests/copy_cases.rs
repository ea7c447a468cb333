//! Tests copying a packed matrix through its image, on any back end.

use baton_kernels::{Epilogue, MatrixId};

use crate::checkpoint::{FORMATS, Tensor};
use crate::rig::{Rig, bits, random, seeded};

const INPUTS: usize = 130;
const OUTPUTS: [usize; 2] = [19, 24];

/// Each matrix has two formats. The spare starts out like another matrix, whose inputs may be in another order.
pub fn assert_a_copy_made_in_pieces_multiplies_alike(rig: &mut Rig) {
    let rng = &mut seeded(3);
    let input = rig.put(&random(rng, 2 * INPUTS, 1.0), INPUTS);
    let mut load = |format: usize| {
        let tensors = [0, 1].map(|it| Tensor::random(rng, FORMATS[(format + it) % FORMATS.len()], OUTPUTS[it], INPUTS));
        rig.load_matrix(&tensors.each_ref().map(Tensor::part), tensors[0].storage()).unwrap()
    };
    let pairs = Vec::from_iter((0..FORMATS.len()).map(|format| [load(format), load(format)]));
    rig.finish_weights(&String::new).unwrap();
    let output = rig.blank(2, OUTPUTS.iter().sum());
    let product = |rig: &mut Rig, matrix: MatrixId| {
        rig.matmul(input, matrix, Epilogue::STORE, output).unwrap();
        bits(&rig.get(output))
    };
    for ([original, other], format) in pairs.into_iter().zip(FORMATS) {
        let (spare, image) = (rig.blank_like(other).unwrap(), rig.matrix_image(original).unwrap());
        assert_eq!(rig.matrix_image(spare).unwrap(), image, "{format:?}");
        for offset in (0..image.bytes).step_by(1021) {
            let mut piece = vec![0; 1021.min(image.bytes - offset)];
            rig.read_image(original, offset, &mut piece).unwrap();
            rig.write_image(spare, offset, &piece).unwrap();
        }
        assert!(product(rig, spare) == product(rig, original), "{format:?}");
        assert!(rig.write_image(spare, image.bytes - 1, &[0; 2]).is_err());
        assert!(rig.write_image(original, 0, &[0]).is_err());
    }
}
