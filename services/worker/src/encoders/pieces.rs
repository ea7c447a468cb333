//! Cuts tiles' embeddings into messages, and checks them as it puts them together again.

use std::sync::Arc;

use baton_engine::TileEmbeddings;
use baton_protocol::TileRows;
use baton_wire::internal::EmbeddingPiece;
use xxhash_rust::xxh3::Xxh3;

/// A piece is small, so that it holds up neither a thread nor the other calls on its connection.
const PIECE_VALUES: usize = 64 << 10;

/// Each piece is made only when it is asked for.
pub fn cut_pieces(tiles: Vec<Arc<TileEmbeddings>>) -> impl Iterator<Item = EmbeddingPiece> + Send {
    let mut places = Vec::new();
    for tile in &tiles {
        for (part, values) in tile.parts().enumerate() {
            places.extend((0..values.len().div_ceil(PIECE_VALUES)).map(|piece| (tile.clone(), part, piece)));
        }
    }
    let mut hasher = Box::new(Xxh3::new());
    places.into_iter().filter_map(move |(tile, part, piece)| {
        let floats = tile.parts().nth(part)?.chunks(PIECE_VALUES).nth(piece)?;
        let values = Vec::from_iter(floats.iter().map(|value| value.to_le_bytes())).into_flattened();
        hasher.update(&values);
        Some(EmbeddingPiece { values, checksum: hasher.digest() })
    })
}

/// The caller works this out from its own model and the job, so an encoder cannot make it take more memory.
#[derive(Clone, Copy)]
pub struct TileShape {
    pub tokens: usize,
    pub hidden: usize,
    /// This many of the decoder's layers take features besides the embeddings.
    pub fed_layers: usize,
}

pub struct TileAssembly {
    shape: TileShape,
    tiles: Vec<TileEmbeddings>,
    /// The number of values that have come.
    filled: usize,
    hasher: Box<Xxh3>,
}

impl TileAssembly {
    pub fn new(shape: TileShape, tiles: usize) -> Self {
        let tiles = vec![TileEmbeddings::new(shape.tokens, shape.hidden); tiles];
        Self { shape, tiles, filled: 0, hasher: Box::default() }
    }

    pub fn take(&mut self, piece: &EmbeddingPiece) -> Result<(), &'static str> {
        if piece.values.is_empty() {
            return Ok(());
        }
        self.hasher.update(&piece.values);
        if self.hasher.digest() != piece.checksum {
            return Err("its embeddings were damaged on the way");
        }
        let (part_values, parts) = (self.shape.tokens * self.shape.hidden, 1 + self.shape.fed_layers);
        let (part, (floats, rest)) = (self.filled / part_values, piece.values.as_chunks());
        let fits = rest.is_empty() && self.filled % part_values + floats.len() <= part_values;
        let tile = self.tiles.get_mut(part / parts).filter(|_| fits).ok_or("its embeddings have another shape")?;
        let values = Vec::from_iter(floats.iter().copied().map(f32::from_le_bytes));
        if !values.iter().all(|value| value.is_finite()) {
            return Err("its embeddings are not finite");
        }
        self.filled += values.len();
        tile.extend(Some(TileRows { added: (part % parts).checked_sub(1), values, is_last: false }));
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<Arc<TileEmbeddings>>, &'static str> {
        let TileShape { tokens, hidden, fed_layers } = self.shape;
        if self.filled < self.tiles.len() * tokens * hidden * (1 + fed_layers) {
            return Err("its embeddings ended early");
        }
        Ok(self.tiles.into_iter().map(Arc::new).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each part takes two pieces.
    const SHAPE: TileShape = TileShape { tokens: 65, hidden: 1024, fed_layers: 1 };

    fn tile(first: f32) -> Arc<TileEmbeddings> {
        let mut tile = TileEmbeddings::new(SHAPE.tokens, SHAPE.hidden);
        for (added, sign) in [(None, 1.0), (Some(0), -1.0)] {
            let values = (0..SHAPE.tokens * SHAPE.hidden).map(|at| sign * (first + at as f32)).collect();
            tile.extend(Some(TileRows { added, values, is_last: false }));
        }
        Arc::new(tile)
    }

    fn assemble(shape: TileShape, count: usize, pieces: &[EmbeddingPiece]) -> Result<Vec<Vec<f32>>, &'static str> {
        let mut assembly = TileAssembly::new(shape, count);
        pieces.iter().try_for_each(|piece| assembly.take(piece))?;
        Ok(values_of(&assembly.finish()?))
    }

    fn values_of(tiles: &[Arc<TileEmbeddings>]) -> Vec<Vec<f32>> {
        tiles.iter().flat_map(|tile| tile.parts()).map(<[f32]>::to_vec).collect()
    }

    #[test]
    fn tiles_arrive_as_they_were_or_are_refused() {
        let tiles = vec![tile(0.5), tile(7.0)];
        let mut pieces = Vec::from_iter(cut_pieces(tiles.clone()));
        assert_eq!(pieces.len(), 8);
        pieces.insert(3, EmbeddingPiece::default());
        assert!(assemble(SHAPE, 2, &pieces) == Ok(values_of(&tiles)));

        let refusal = |shape, count, pieces: &[EmbeddingPiece]| assemble(shape, count, pieces).err().unwrap();
        assert!(refusal(SHAPE, 1, &pieces).contains("another shape"));
        assert!(refusal(TileShape { tokens: 63, ..SHAPE }, 2, &pieces).contains("another shape"));
        assert!(refusal(SHAPE, 2, &pieces[..8]).contains("ended early"));
        assert!(refusal(SHAPE, 2, &pieces[1..]).contains("damaged"));
        assert!(refusal(SHAPE, 1, &Vec::from_iter(cut_pieces(vec![tile(f32::NAN)]))).contains("not finite"));
        pieces[5].values[9] ^= 1;
        assert!(refusal(SHAPE, 2, &pieces).contains("damaged"));
    }
}
