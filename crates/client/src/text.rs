//! Mends, as an answer streams in, the two things that fail it before any item can be told apart:
//! bytes that are not UTF-8, and a key that `serde_json` reserves for itself.

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use kube::client::DynBody;

/// Such bytes can only lie in a string. Half a character in their place is valid JSON, and still
/// shows which object had them.
const STAND_IN: &[u8] = br"\udcff";

const RESERVED: &[u8] = b"$serde_json::private::RawValue";

pub fn mend(response: Response<Box<DynBody>>) -> Response<Box<DynBody>> {
    let format = response.headers().get(CONTENT_TYPE);
    if !format.is_some_and(|it| it.as_bytes().starts_with(b"application/json")) {
        return response;
    }
    let mut text = Text::default();
    response.map(|body| Box::new(body.map_frame(move |it| it.map_data(|it| text.next(it)))) as _)
}

#[derive(Default)]
pub struct Text {
    /// The start of a character that the last piece ended in.
    begun: Vec<u8>,
    /// How much of the reserved key the last characters spell, and the escape that has begun since.
    spelled: usize,
    escape: Vec<u8>,
}

impl Text {
    pub fn next(&mut self, piece: Bytes) -> Bytes {
        let piece = self.as_utf8(piece);
        let (mut text, mut copied, mut at) = (Vec::new(), 0, 0);
        while at < piece.len() {
            if self.spelled == 0 && self.escape.is_empty() {
                let Some(next) = piece[at..].iter().position(|it| matches!(it, b'$' | b'\\'))
                else {
                    break;
                };
                at += next;
            }
            at += 1;
            if self.ends_reserved_key(piece[at - 1]) {
                text.extend(piece[copied..at].iter().chain(b"_"));
                copied = at;
            }
        }
        if copied == 0 { piece } else { [&text, &piece[copied..]].concat().into() }
    }

    fn ends_reserved_key(&mut self, byte: u8) -> bool {
        self.escape.push(byte);
        let character = match &self.escape[..] {
            [b'\\', b'u', digits @ ..] if digits.len() == 4 => {
                str::from_utf8(digits).ok().and_then(|it| u8::from_str_radix(it, 16).ok())
            }
            [b'\\'] | [b'\\', b'u', ..] => return false,
            [b'\\', _] => None,
            _ => Some(byte),
        };
        self.escape.clear();
        let goes_on = character.is_some_and(|it| RESERVED.get(self.spelled) == Some(&it));
        self.spelled =
            if goes_on { self.spelled + 1 } else { usize::from(character == Some(b'$')) };
        self.spelled == RESERVED.len()
    }

    fn as_utf8(&mut self, piece: Bytes) -> Bytes {
        if self.begun.is_empty() && str::from_utf8(&piece).is_ok() {
            return piece;
        }
        let (bytes, mut text) = ([&std::mem::take(&mut self.begun), &*piece].concat(), Vec::new());
        let mut chunks = bytes.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.extend_from_slice(chunk.valid().as_bytes());
            if chunks.peek().is_some() {
                text.extend_from_slice(STAND_IN);
            } else {
                self.begun = chunk.invalid().into();
            }
        }
        text.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_those_two_are_changed_wherever_the_pieces_end() {
        let cases: [(&[u8], _); 4] = [
            (b"\xc3\xa9\xf0\x9f\x98\x80 \xff \xf0\x9f.", r"é😀 \udcff \udcff."),
            (br"$$serde_json::private::RawValue.", r"$$serde_json::private::RawValue_."),
            (
                br"\u0024serde_json:\u003Aprivate::RawValue",
                r"\u0024serde_json:\u003Aprivate::RawValue_",
            ),
            (br"\\u0024serde_json::private::RawValue", r"\\u0024serde_json::private::RawValue"),
        ];
        for (bytes, expected) in cases {
            for size in 1..=bytes.len() {
                let mut text = Text::default();
                let pieces = bytes.chunks(size).flat_map(|it| text.next(it.into()));
                assert_eq!(String::from_utf8(pieces.collect()).unwrap(), expected);
            }
        }
    }
}
