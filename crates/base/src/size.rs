//! Sizes as people read and write them. Every unit is binary, as in `nvidia-smi`.

use std::fmt;
use std::str::FromStr;

/// A number of bytes. It prints as PyTorch's messages do: `512 bytes`, `1.50 GiB`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Size(pub u64);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SizeError {
    #[error("a size needs a unit, such as {0}G or {0}M")]
    NoUnit(String),
    #[error("expected a size such as 20G, 1.5g or 512M")]
    Malformed,
    #[error("a percentage must be above 0, and at most 100")]
    Percentage,
}

impl FromStr for Size {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let text = text.trim();
        let parsed = parse_size::Config::new().with_binary().parse_size(text);
        let bytes = parsed.map_err(|_| SizeError::Malformed)?;
        if text.ends_with(|last: char| last.is_ascii_alphabetic()) {
            Ok(Size(bytes))
        } else {
            Err(SizeError::NoUnit(text.to_owned()))
        }
    }
}

/// An amount of one GPU's memory.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub enum Portion {
    Bytes(u64),
    /// Of the card's capacity, above 0 and up to 1.
    Share(f64),
    All,
}

impl Portion {
    /// `All` is the whole card here. A reservation takes it to mean what is free.
    pub fn of(self, capacity: u64) -> u64 {
        match self {
            Portion::Bytes(bytes) => bytes,
            Portion::Share(share) => (share * capacity as f64) as u64,
            Portion::All => capacity,
        }
    }
}

impl FromStr for Portion {
    type Err = SizeError;

    fn from_str(text: &str) -> Result<Self, SizeError> {
        let text = text.trim();
        match text.strip_suffix('%').map(|number| number.trim().parse::<f64>()) {
            Some(Ok(percent)) if percent > 0.0 && percent <= 100.0 => {
                Ok(Portion::Share(percent / 100.0))
            }
            Some(_) => Err(SizeError::Percentage),
            None if text.eq_ignore_ascii_case("all") => Ok(Portion::All),
            None => text.parse().map(|Size(bytes)| Portion::Bytes(bytes)),
        }
    }
}

impl fmt::Display for Portion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Portion::Bytes(bytes) => Size(bytes).fmt(f),
            Portion::Share(share) => write!(f, "{:.0}%", 100.0 * share),
            Portion::All => write!(f, "all"),
        }
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let units = [("GiB", 1u64 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
        f.pad(&match units.into_iter().find(|&(_, unit)| self.0 >= unit) {
            Some((name, unit)) => format!("{:.2} {name}", self.0 as f64 / unit as f64),
            None => format!("{} bytes", self.0),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_binary() {
        for text in ["20G", "20GiB", "20 gb", " 20g ", "20480M", "21474836480B"] {
            assert_eq!(text.parse(), Ok(Size(20 << 30)), "{text}");
        }
        assert_eq!("1.5g".parse(), Ok(Size(3 << 29)));
    }

    #[test]
    fn a_bare_number_gets_a_hint() {
        let error = "20".parse::<Size>().unwrap_err();
        assert_eq!(error.to_string(), "a size needs a unit, such as 20G or 20M");
        for text in ["", "G", "-1G", "1,5G", "20 apples", "99999999999T"] {
            assert_eq!(text.parse::<Size>(), Err(SizeError::Malformed), "{text}");
        }
    }

    #[test]
    fn prints_like_pytorch() {
        let printed = [512, 1536, 20 << 20, 3 << 29].map(|bytes| Size(bytes).to_string());
        assert_eq!(printed, ["512 bytes", "1.50 KiB", "20.00 MiB", "1.50 GiB"]);
    }
}
