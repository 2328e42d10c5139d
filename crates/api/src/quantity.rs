//! Kubernetes' quantity grammar, in exact integer arithmetic.

/// Longer text is refused unread. The longest sensible quantity has about 25
/// characters.
pub const MAX_LEN: usize = 64;

/// Why text is not a quantity.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct NotAQuantity;

/// Parses a quantity, rounded up as Kubernetes' `Quantity.Value` does.
/// Negative values give 0 and huge ones `u64::MAX`, for the caller's range
/// check to refuse.
pub fn parse(text: &str) -> Result<u64, NotAQuantity> {
    if text.len() > MAX_LEN {
        return Err(NotAQuantity);
    }
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let number_len =
        unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(number_len);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || (whole.is_empty() && fraction.is_empty()) {
        return Err(NotAQuantity);
    }
    let (power_of_ten, power_of_1024) = scale(suffix)?;
    if text.starts_with('-') {
        return Ok(0);
    }

    // Decimal digits, least significant first, so that no length of input
    // loses precision.
    let mut digits: Vec<u32> = (whole.bytes().chain(fraction.bytes()))
        .rev()
        .map(|digit| u32::from(digit - b'0'))
        .collect();
    for _ in 0..power_of_1024 {
        multiply(&mut digits, 1024);
    }
    Ok(round_up(&digits, i64::from(power_of_ten) - fraction.len() as i64))
}

/// The suffix as powers of 10 and of 1024.
fn scale(suffix: &str) -> Result<(i32, usize), NotAQuantity> {
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    if let Some(position) = DECIMAL.iter().position(|known| *known == suffix) {
        return Ok((3 * position as i32 - 9, 0));
    }
    if let Some(position) = BINARY.iter().position(|known| *known == suffix) {
        return Ok((0, position + 1));
    }
    let exponent = suffix.strip_prefix(['e', 'E']).ok_or(NotAQuantity)?;
    Ok((exponent.parse().map_err(|_| NotAQuantity)?, 0))
}

fn multiply(digits: &mut Vec<u32>, factor: u32) {
    let mut carry = 0;
    for digit in digits.iter_mut() {
        carry += *digit * factor;
        *digit = carry % 10;
        carry /= 10;
    }
    while carry > 0 {
        digits.push(carry % 10);
        carry /= 10;
    }
}

/// `digits` times ten to the `exponent`, rounded up and saturating.
fn round_up(digits: &[u32], exponent: i64) -> u64 {
    let dropped = usize::try_from(-exponent).unwrap_or(0).min(digits.len());
    let (fraction, whole) = digits.split_at(dropped);
    let value = whole
        .iter()
        .rev()
        .fold(0u64, |value, digit| value.saturating_mul(10).saturating_add(u64::from(*digit)));
    let factor = 10u64.saturating_pow(exponent.clamp(0, 20) as u32);
    let inexact = fraction.iter().any(|digit| *digit != 0);
    value.saturating_mul(factor).saturating_add(inexact.into())
}
