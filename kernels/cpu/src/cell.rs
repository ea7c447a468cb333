//! Writes one token's key and value into a head's tiles, reads them back, or copies them from another head's.

use baton_kernels::tile::{PAGE_TOKENS, fp8_scale, from_fp8, key_index, to_fp8, value_index};
use baton_kv::{KvType, PageLayout};

/// `value` is empty for MLA.
///
/// # Safety
/// `cell` must be a writable cell of this type and these widths, in which no other thread uses this token's elements.
#[inline(always)]
pub unsafe fn store(cell: *mut u8, kv_type: KvType, token: usize, key: &[f32], value: &[f32]) {
    assert!(token < PAGE_TOKENS);
    match kv_type {
        // SAFETY: the caller promises the cell.
        KvType::Bf16 => unsafe { store_tiles(cell.cast(), token, (key, round), (value, round)) },
        KvType::Fp8 => {
            let (key_scale, value_scale) = (fp8_scale(key), fp8_scale(value));
            // SAFETY: the caller promises the cell, in which each tile's scales follow both tiles.
            unsafe {
                store_tiles(cell, token, (key, |it| to_fp8(it, key_scale)), (value, |it| to_fp8(it, value_scale)));
                let scales = cell.add(PAGE_TOKENS * (key.len() + value.len()));
                scales.add(token).write(key_scale);
                if !value.is_empty() {
                    scales.add(PAGE_TOKENS + token).write(value_scale);
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn store_tiles<T>(
    key_tile: *mut T,
    token: usize,
    (key, key_element): (&[f32], impl Fn(f32) -> T),
    (value, value_element): (&[f32], impl Fn(f32) -> T),
) {
    let value_tile = key_tile.wrapping_add(PAGE_TOKENS * key.len());
    for (pair, &[even, odd]) in key.as_chunks().0.iter().enumerate() {
        let elements = [key_element(even), key_element(odd)];
        // SAFETY: the index lies within the tile, and only this thread writes this token's elements.
        unsafe { key_tile.add(key_index(token, 2 * pair)).cast::<[T; 2]>().write(elements) };
    }
    for (dim, &element) in value.iter().enumerate() {
        // SAFETY: the same holds for the value tile.
        unsafe { value_tile.add(value_index(token, dim, value.len())).write(value_element(element)) };
    }
}

/// Reads one token's key.
///
/// # Safety
/// `head` must be a readable head of this layout, in which no thread writes this token's elements.
pub unsafe fn read_key(layout: &PageLayout, head: *const u8, token: usize, key: &mut [f32]) {
    assert!(token < PAGE_TOKENS && key.len() == layout.key_dim);
    for (dim, element) in key.iter_mut().enumerate() {
        // SAFETY: the index lies within the key tile, and the keys' scales follow both tiles.
        let bits = unsafe {
            match layout.kv_type {
                KvType::Bf16 => head.cast::<u16>().add(key_index(token, dim)).read(),
                KvType::Fp8 => {
                    from_fp8(head.add(key_index(token, dim)).read(), head.add(layout.tiles_bytes() + token).read())
                }
            }
        };
        *element = f32::from_bits(u32::from(bits) << 16);
    }
}

/// Rounds to the nearest bfloat16, with ties to even. It avoids the branches of a general conversion.
#[inline(always)]
pub fn round(value: f32) -> u16 {
    let bits = value.to_bits();
    (bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16) as u16
}

/// Copies one token's key and value, with their scales, between two heads. Each head comes with its token.
///
/// # Safety
/// Both must be heads of this layout, and no other thread may use the second.
#[inline(always)]
pub unsafe fn copy(layout: &PageLayout, (from, source): (*const u8, usize), (to, target): (*mut u8, usize)) {
    assert!(source < PAGE_TOKENS && target < PAGE_TOKENS);
    // SAFETY: the caller promises the heads, in which each tile's scales follow both tiles.
    unsafe {
        match layout.kv_type {
            KvType::Bf16 => copy_tiles::<u16>(layout, (from.cast(), source), (to.cast(), target)),
            KvType::Fp8 => copy_tiles(layout, (from, source), (to, target)),
        }
        for scales in (layout.tiles_bytes()..layout.head_bytes()).step_by(PAGE_TOKENS) {
            to.add(scales + target).write(from.add(scales + source).read());
        }
    }
}

#[inline(always)]
unsafe fn copy_tiles<T>(layout: &PageLayout, (from, source): (*const T, usize), (to, target): (*mut T, usize)) {
    let PageLayout { key_dim, value_dim, .. } = *layout;
    for dim in (0..key_dim).step_by(2) {
        // SAFETY: both pairs lie within their key tiles.
        unsafe { from.add(key_index(source, dim)).copy_to_nonoverlapping(to.add(key_index(target, dim)), 2) };
    }
    for dim in 0..value_dim {
        let index = |token| PAGE_TOKENS * key_dim + value_index(token, dim, value_dim);
        // SAFETY: both elements lie within their value tiles.
        unsafe { to.add(index(target)).write(from.add(index(source)).read()) };
    }
}
