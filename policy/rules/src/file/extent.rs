//! Measuring a text by its tokens, before a parser builds anything of it.
//!
//! A value of two bytes takes hundreds in a tree. And TOML's parser limits the dots of one key and
//! the nesting of brackets, but not their product, which is enough to overflow the stack.

use jsonc_parser::Scanner;
use jsonc_parser::tokens::Token;
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

use super::tree::MAX_DEPTH;

/// More than the rules that fit into one record have.
const MAX_VALUES: usize = 1_000_000;
const TOO_MANY: &str = "the file has more than 1,000,000 keys and values";
pub(super) const TOO_DEEP: &str = "values are nested more than 32 deep";

/// Where a text passes a limit, and which.
pub(super) type Excess = (usize, &'static str);

/// What is not JSON is left for the parser to report. That limits the depth itself.
pub(super) fn check_json(text: &str) -> Result<(), Excess> {
    let mut scanner = Scanner::new(text, &Default::default());
    let mut values = 0;
    while let Ok(Some(token)) = scanner.scan() {
        match token {
            Token::CloseBrace | Token::CloseBracket | Token::Comma | Token::Colon => {}
            Token::CommentLine(_) | Token::CommentBlock(_) => {}
            _ if values == MAX_VALUES => return Err((scanner.token_start(), TOO_MANY)),
            _ => values += 1,
        }
    }
    Ok(())
}

pub(super) fn check_toml(text: &str) -> Result<(), Excess> {
    // For each open bracket, the one that closes it and the depth within.
    let mut open: Vec<(TokenKind, usize)> = Vec::new();
    let mut values = 0;
    let mut dots = 0;
    for token in Source::new(text).lex() {
        let depth = open.last().map_or(0, |(_, depth)| *depth) + dots;
        if depth > MAX_DEPTH + 1 {
            return Err((token.span().start(), TOO_DEEP));
        }
        let closer = match token.kind() {
            TokenKind::LeftCurlyBracket => Some(TokenKind::RightCurlyBracket),
            TokenKind::LeftSquareBracket => Some(TokenKind::RightSquareBracket),
            _ => None,
        };
        open.extend(closer.map(|closer| (closer, depth + 1)));
        match token.kind() {
            TokenKind::Dot => dots += 1,
            TokenKind::Comma => dots = 0,
            TokenKind::Newline if open.is_empty() => dots = 0,
            kind @ (TokenKind::RightCurlyBracket | TokenKind::RightSquareBracket) => {
                if open.pop_if(|(closer, _)| *closer == kind).is_some() {
                    dots = 0;
                }
            }
            TokenKind::Newline | TokenKind::Whitespace | TokenKind::Comment => {}
            TokenKind::Equals | TokenKind::Eof => {}
            _ if values == MAX_VALUES => return Err((token.span().start(), TOO_MANY)),
            _ if closer.is_some() => (values, dots) = (values + 1, 0),
            _ => values += 1,
        }
    }
    Ok(())
}
