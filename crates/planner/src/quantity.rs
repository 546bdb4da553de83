//! Kubernetes quantities, such as `8Gi`, `1.5G`, `250m` and `1e9`, in exact arithmetic.

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum QuantityError {
    #[error("not a quantity; write a number with an optional suffix, such as 8Gi, 500Mi or 10G")]
    Malformed,
    #[error("the quantity is negative; write one of zero or more")]
    Negative,
    #[error("the quantity does not fit in 64 bits; write a smaller one")]
    TooLarge,
}

/// The quantity in whole units, rounded up.
pub fn parse_quantity(text: &str) -> Result<u64, QuantityError> {
    parse(text, 0)
}

/// The quantity in thousandths, rounded up.
pub fn parse_quantity_millis(text: &str) -> Result<u64, QuantityError> {
    parse(text, 3)
}

fn parse(text: &str, extra_tens: i64) -> Result<u64, QuantityError> {
    let text = text.trim();
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let end = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
    let (number, suffix) = unsigned.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    if fraction.contains('.') || whole.len() + fraction.len() == 0 {
        return Err(QuantityError::Malformed);
    }
    let (tens, kibis) = scale(suffix).ok_or(QuantityError::Malformed)?;

    // Decimal digits, lowest first, so that any length stays exact.
    let mut digits: Vec<u32> =
        whole.chars().chain(fraction.chars()).rev().filter_map(|c| c.to_digit(10)).collect();
    if digits.iter().all(|&digit| digit == 0) {
        return Ok(0);
    }
    if text.starts_with('-') {
        return Err(QuantityError::Negative);
    }
    for _ in 0..kibis {
        multiply(&mut digits, 1024);
    }
    shift(&digits, tens + extra_tens - fraction.len() as i64).ok_or(QuantityError::TooLarge)
}

/// The powers of 10 and of 1,024 that a suffix stands for.
fn scale(suffix: &str) -> Option<(i64, usize)> {
    let decimal =
        ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].iter().position(|&s| s == suffix);
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].iter().position(|&s| s == suffix);
    match (decimal, binary) {
        (Some(position), _) => Some((3 * position as i64 - 9, 0)),
        (_, Some(position)) => Some((0, position + 1)),
        _ => Some((suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(), 0)),
    }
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

/// The digits times ten to the given power, rounded up.
fn shift(digits: &[u32], tens: i64) -> Option<u64> {
    let (dropped, kept) = digits.split_at((-tens).clamp(0, digits.len() as i64) as usize);
    let value = kept
        .iter()
        .rev()
        .try_fold(0u64, |value, &digit| value.checked_mul(10)?.checked_add(digit.into()))?;
    let factor = 10u64.checked_pow(u32::try_from(tens.max(0)).ok()?)?;
    value.checked_mul(factor)?.checked_add(dropped.iter().any(|&digit| digit > 0).into())
}

/// Bytes as people read them, to a hundredth of the unit.
pub fn format_bytes(bytes: u64) -> String {
    let units = [("Ti", 1u64 << 40), ("Gi", 1 << 30), ("Mi", 1 << 20), ("Ki", 1 << 10)];
    let (unit, size) = units.into_iter().find(|&(_, size)| bytes >= size).unwrap_or(("", 1));
    // Rounded down, so that a size shown as on offer can be asked for.
    format!("{}{unit}", (u128::from(bytes) * 100 / u128::from(size)) as f64 / 100.0)
}

/// Semver order, but with the leading zeros of NVIDIA's versions (`535.104.05`) and optional minor and patch.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct Version {
    pub numbers: [u64; 3],
    pub released: bool,
}

impl Version {
    pub fn parse(text: &str) -> Option<Self> {
        let text = text.trim();
        let text = text.strip_prefix(['v', 'V']).unwrap_or(text).split('+').next()?;
        let mut numbers = [0; 3];
        for (position, part) in text.split('-').next()?.split('.').enumerate() {
            *numbers.get_mut(position)? = part.parse().ok()?;
        }
        Some(Self { numbers, released: !text.contains('-') })
    }
}
