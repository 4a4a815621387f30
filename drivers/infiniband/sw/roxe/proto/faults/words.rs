// SPDX-License-Identifier: GPL-2.0

//! The words of a line, and the numbers in them.

use super::names::{
    Names,
    SIZE_UNITS, //
};
use crate::wire::Gid;
use core::net::IpAddr;

/// What is left of a line.
#[derive(Clone, Copy)]
pub(super) struct Words<'a>(pub(super) &'a [u8]);

/// Splits `text` before the first byte that `ends` it.
fn split(text: &[u8], ends: impl Fn(u8) -> bool) -> (&[u8], &[u8]) {
    let at = text.iter().position(|byte| ends(*byte));
    at.and_then(|at| text.split_at_checked(at))
        .unwrap_or((text, &[]))
}

impl<'a> Words<'a> {
    /// Moves to the next word, and returns whether there is one before the end or a comment.
    pub(super) fn has_more(&mut self) -> bool {
        self.0 = self.0.trim_ascii_start();
        self.0.first().is_some_and(|byte| *byte != b'#')
    }

    /// Returns what has been taken since `start`.
    pub(super) fn since(&self, start: Self) -> &'a [u8] {
        let len = start.0.len().saturating_sub(self.0.len());
        start.0.get(..len).unwrap_or_default().trim_ascii()
    }

    /// Takes a word, which is empty if none comes next.
    pub(super) fn word(&mut self) -> &'a [u8] {
        let ends = |byte: u8| byte.is_ascii_whitespace() || b"=#".contains(&byte);
        let word;
        (word, self.0) = split(self.0.trim_ascii_start(), ends);
        word
    }

    /// Takes `=` and the value after it, if they come next. An unclosed quote gives an empty value.
    pub(super) fn value(&mut self) -> Option<&'a [u8]> {
        self.0 = self.0.trim_ascii_start().strip_prefix(b"=")?;
        let [quote @ (b'"' | b'\''), quoted @ ..] = self.0.trim_ascii_start() else {
            return Some(self.word());
        };
        let (value, rest) = split(quoted, |byte| byte == *quote);
        self.0 = rest.get(1..).unwrap_or_default();
        Some(if rest.is_empty() { rest } else { value })
    }

    /// Reads a decimal fraction and its unit, which is the rest of `value` or the next word.
    pub(super) fn quantity(&mut self, value: &[u8], units: &Names<u64>) -> Option<u64> {
        let (digits, unit) = split(value, |byte| !byte.is_ascii_digit() && byte != b'.');
        let mut after = *self;
        let mut unit = units.find(if unit.is_empty() { after.word() } else { unit })?;
        *self = after;

        let (whole, fraction) = split(digits, |byte| byte == b'.');
        let fraction = fraction.get(1..).unwrap_or_default();
        let mut total = match whole {
            [] if !fraction.is_empty() => 0,
            _ => in_radix(whole, 10)?.checked_mul(unit)?,
        };
        for digit in fraction {
            let digit = u64::from(char::from(*digit).to_digit(10)?);
            unit /= 10;
            if unit == 0 && digit > 0 {
                return None;
            }
            total = total.checked_add(digit.checked_mul(unit)?)?;
        }
        Some(total)
    }
}

fn in_radix(digits: &[u8], radix: u32) -> Option<u64> {
    u64::from_str_radix(core::str::from_utf8(digits).ok()?, radix).ok()
}

/// Returns `word` without `prefix`, in either case, if it has that.
pub(super) fn without<'a>(word: &'a [u8], prefix: &str) -> Option<&'a [u8]> {
    let (start, rest) = word.split_at_checked(prefix.len())?;
    start
        .eq_ignore_ascii_case(prefix.as_bytes())
        .then_some(rest)
}

/// Reads a decimal number, or a hexadecimal one after `0x`.
pub(super) fn number(word: &[u8]) -> Option<u64> {
    without(word, "0x").map_or_else(|| in_radix(word, 10), |digits| in_radix(digits, 16))
}

/// Reads a number of bytes, which may have a unit.
fn size(word: &[u8]) -> Option<u64> {
    let (digits, unit) = split(word, |byte| !byte.is_ascii_digit());
    number(word).or_else(|| in_radix(digits, 10)?.checked_mul(SIZE_UNITS.find(unit)?))
}

/// Reads one size, or the least and the most around `-` or `..`. One of those may be left out.
pub(super) fn sizes(word: &[u8]) -> Option<(u64, u64)> {
    let (least, rest) = split(word, |byte| b"-.".contains(&byte));
    let (least, most) = match (least, rest) {
        (_, []) => size(least).map(|only| (only, only))?,
        ([], [b'-'] | [b'.', b'.']) => return None,
        (_, [b'-', most @ ..] | [b'.', b'.', most @ ..]) => {
            let end = |word: &[u8], open| {
                if word.is_empty() {
                    Some(open)
                } else {
                    size(word)
                }
            };
            (end(least, 0)?, end(most, u64::MAX)?)
        }
        _ => return None,
    };
    (least <= most).then_some((least, most))
}

/// Reads an IP address or a GID.
pub(super) fn address(word: &[u8]) -> Option<Gid> {
    match core::str::from_utf8(word).ok()?.parse().ok()? {
        IpAddr::V4(address) => Some(address.to_ipv6_mapped()),
        IpAddr::V6(address) => Some(address),
    }
}

/// Splits text into lines, which LF, CR or both end.
pub(super) fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let lines = text.split(|byte| *byte == b'\n');
    let trimmed = lines.map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    trimmed.flat_map(|line| line.split(|byte| *byte == b'\r'))
}
