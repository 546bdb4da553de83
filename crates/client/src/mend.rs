//! Rewrites valid JSON that `serde_json` does not read into JSON that it does.

use std::collections::BTreeSet;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

/// Far beyond any real object, and within what `serde_json` reads.
const DEPTH: usize = 64;

/// With what had to be replaced. No stand-in is a value that any setting of ours takes.
pub fn mended(json: &str) -> (String, BTreeSet<&'static str>) {
    let (mut kept, mut found) = (String::new(), BTreeSet::new());
    let (mut rest, mut depth) = (json, 0);
    while !rest.is_empty() {
        let token;
        (token, rest) = rest.split_at(token_length(rest));
        let opens = matches!(token, "[" | "{");
        depth += usize::from(opens);
        let replaced = match token.as_bytes()[0] {
            _ if opens && depth == DEPTH + 1 => Some(("null".into(), "values nested too deeply")),
            _ if depth > DEPTH => Some((String::new(), "values nested too deeply")),
            b'"' => mended_text(token),
            b'-' | b'0'..=b'9' if serde_json::from_str::<f64>(token).is_err() => {
                Some(("1e308".into(), "a number out of range"))
            }
            _ => None,
        };
        kept.push_str(replaced.as_ref().map_or(token, |(text, _)| text));
        found.extend(replaced.map(|(_, what)| what));
        depth -= usize::from(matches!(token, "]" | "}"));
    }
    (kept, found)
}

/// Of a string or a number. All else goes by the character, and is ASCII.
fn token_length(json: &str) -> usize {
    let end = match json.as_bytes()[0] {
        b'"' => {
            let mut is_escaped = false;
            let closes = |byte| {
                let was_escaped = is_escaped;
                is_escaped = byte == b'\\' && !was_escaped;
                byte == b'"' && !was_escaped
            };
            json.bytes().skip(1).position(closes).map(|at| at + 2)
        }
        b'-' | b'0'..=b'9' => json.find(|it: char| !it.is_ascii_digit() && !"+-.eE".contains(it)),
        _ => Some(1),
    };
    end.unwrap_or(json.len())
}

fn mended_text(token: &str) -> Option<(String, &'static str)> {
    let (text, what) = match serde_json::from_str::<String>(token) {
        Err(_) => ("\u{fffd}", "text that is not Unicode"),
        Ok(text) if is_time(&text) && serde_json::from_str::<Time>(token).is_err() => {
            ("9999-01-01T00:00:00Z", "a date out of range")
        }
        Ok(_) => return None,
    };
    Some((format!("\"{text}\""), what))
}

/// Whether it is written as the API server writes times.
fn is_time(text: &str) -> bool {
    let mut marks = text.trim_start_matches('-').replace(|it: char| it.is_ascii_digit(), "");
    marks.retain(|it| it != '.');
    marks == "--T::Z"
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_what_cannot_be_read_is_replaced() {
        let deep = format!("{}\"]}}\"{}", "[{\"a\":".repeat(2000), "}]".repeat(2000));
        for (odd, what) in [
            (&*deep, "values nested too deeply"),
            (r#""\ud83d""#, "text that is not Unicode"),
            (r#"{"a\udc00": 1}"#, "text that is not Unicode"),
            ("-1.5E+999", "a number out of range"),
            (r#""9999-12-31T23:59:59Z""#, "a date out of range"),
        ] {
            let before =
                r#"["[\"[\\", "\\ud83d \ud83d\ude00", -1e-9, true, "2030-01-01T00:00:00Z"]"#;
            let (json, found) = mended(&format!(r#"{{"before":{before},"odd":{odd},"z":[1]}}"#));
            let read: Value = serde_json::from_str(&json).unwrap();
            assert_eq!(read["before"], serde_json::from_str::<Value>(before).unwrap());
            assert_eq!((&read["z"], found), (&json!([1]), [what].into()));
        }
    }
}
