//! A set of line numbers, at one bit a line.

#[derive(Default)]
pub struct LineSet(Vec<u64>);

impl LineSet {
    pub fn contains(&self, line: u64) -> bool {
        self.0.get((line / 64) as usize).is_some_and(|word| word >> (line % 64) & 1 == 1)
    }

    pub fn insert(&mut self, line: u64) {
        let index = (line / 64) as usize;
        if self.0.len() <= index {
            self.0.resize(index + 1, 0);
        }
        self.0[index] |= 1 << (line % 64);
    }
}
