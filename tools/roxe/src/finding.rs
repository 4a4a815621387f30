// SPDX-License-Identifier: GPL-2.0

//! A bug that the driver has proved, as the driver words it.

mod message;

use crate::terminal;
use serde_json::{Map, Value};

/// The fields of a finding. A newer driver may send keys and kinds that are unknown here.
pub struct Finding(Map<String, Value>);

impl Finding {
    pub fn parse(words: &str) -> Self {
        let field = |(key, text): (&str, &str)| {
            let value = match key {
                "device" | "comm" => decode_name(text).map(Value::from),
                _ => decode_number(text).map(Value::from),
            };
            (key.into(), value.unwrap_or_else(|| text.into()))
        };
        Self(fields(words).map(field).collect())
    }

    pub fn print(&self) {
        let line = format!("{}: {}", self.text("kind"), self.place());
        terminal::explain(&line, &self.advice());
    }

    pub fn to_json(&self) -> Value {
        let message = format!("{}. {}", self.place(), self.advice().join(" "));
        let mut object = self.0.clone();
        object.insert("message".into(), message.into());
        object.into()
    }

    fn number(&self, key: &str) -> Option<u64> {
        self.0.get(key)?.as_u64()
    }

    fn text(&self, key: &str) -> String {
        match self.0.get(key) {
            Some(Value::String(text)) => text.clone(),
            Some(number) => number.to_string(),
            None => "?".into(),
        }
    }
}

/// Splits the driver's `key=value` words.
pub fn fields(words: &str) -> impl Iterator<Item = (&str, &str)> {
    words.split(' ').filter_map(|word| word.split_once('='))
}

fn decode_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

fn decode_name(hex: &str) -> Option<String> {
    let byte = |at| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
    let bytes: Option<Vec<u8>> = (0..hex.len()).step_by(2).map(byte).collect();
    Some(String::from_utf8_lossy(&bytes?).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    fn parse(words: &str) -> Value {
        Finding::parse(words).0.into()
    }

    #[test]
    fn numbers_are_numbers_and_names_are_text() {
        assert_eq!(
            parse("device=3132 comm=610a20ff pid=12 opcode=SEND wr_id=0xffffffffffffffff"),
            json!({
                "device": "12", "comm": "a\n \u{fffd}", "pid": 12, "opcode": "SEND",
                "wr_id": u64::MAX,
            })
        );
    }

    #[test]
    fn what_is_unknown_or_malformed_passes_through() {
        assert_eq!(
            parse("kind=new bare  depth=3 colour=a=b addr=0xg comm=616 device=aé0"),
            json!({
                "kind": "new", "depth": 3, "colour": "a=b", "addr": "0xg", "comm": "616",
                "device": "aé0",
            })
        );
    }

    #[test]
    fn the_json_has_the_message() {
        let json = Finding::parse("kind=lost-wakeup device=72 comm=61 pid=1 tid=0 qp=2").to_json();
        assert_eq!(json["kind"], "lost-wakeup");
        let message = json["message"].as_str().unwrap();
        assert!(message.starts_with("a (pid 1), QP 2 of r. The CQ was armed"));
    }
}
