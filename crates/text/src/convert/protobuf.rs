//! Reads the fields of a protobuf message. SentencePiece's file is the only one that this crate meets.

/// A field's value. Fixed-size numbers come as their bytes.
#[derive(Clone, Copy)]
pub enum WireValue<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Returns each field with its number, or `None` if the bytes are no message.
pub fn fields(mut bytes: &[u8]) -> Option<Vec<(u64, WireValue<'_>)>> {
    let mut fields = Vec::new();
    while !bytes.is_empty() {
        let key = number(&mut bytes)?;
        let length = match key % 8 {
            0 => {
                fields.push((key / 8, WireValue::Number(number(&mut bytes)?)));
                continue;
            }
            1 => 8,
            2 => usize::try_from(number(&mut bytes)?).ok()?,
            5 => 4,
            _ => return None,
        };
        fields.push((key / 8, WireValue::Bytes(bytes.split_off(..length)?)));
    }
    Some(fields)
}

/// A number has seven bits in each byte, the lowest first. The top bit says that more follow.
fn number(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)?;
    Some(bytes.split_off(..=last)?.iter().rev().fold(0, |number, byte| number << 7 | u64::from(byte & 0x7f)))
}
