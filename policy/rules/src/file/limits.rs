//! Limits on a file's size and depth, checked on its tokens before it is parsed.
//!
//! A value of two bytes takes hundreds once it is in a tree. Also, the TOML parser limits the dots
//! in one key and the nesting of brackets, but not their product, which can overflow the stack.

use jsonc_parser::Scanner;
use jsonc_parser::tokens::Token;
use toml_parser::Source;
use toml_parser::lexer::TokenKind;

pub(super) const MAX_DEPTH: usize = 32;
/// More values than fit into one ledger record.
const MAX_VALUES: usize = 1_000_000;
const TOO_MANY: &str = "the file has more than 1,000,000 keys and values";
pub(super) const TOO_DEEP: &str = "values are nested more than 32 deep";

pub(super) struct Exceeded {
    pub(super) offset: usize,
    pub(super) message: &'static str,
}

/// Syntax errors are left to the JSON parser, which also limits the depth itself.
pub(super) fn check_json(text: &str) -> Result<(), Exceeded> {
    let mut scanner = Scanner::new(text, &Default::default());
    let mut values = 0;
    while let Ok(Some(token)) = scanner.scan() {
        let offset = scanner.token_start();
        match token {
            Token::CloseBrace | Token::CloseBracket | Token::Comma | Token::Colon => {}
            Token::CommentLine(_) | Token::CommentBlock(_) => {}
            _ if values == MAX_VALUES => return Err(Exceeded { offset, message: TOO_MANY }),
            _ => values += 1,
        }
    }
    Ok(())
}

pub(super) fn check_toml(text: &str) -> Result<(), Exceeded> {
    // For each open bracket, its closing token and the depth inside it.
    let mut open: Vec<(TokenKind, usize)> = Vec::new();
    let mut values = 0;
    let mut dots = 0;
    for token in Source::new(text).lex() {
        let offset = token.span().start();
        let depth = open.last().map_or(0, |(_, depth)| *depth) + dots;
        if depth > MAX_DEPTH + 1 {
            return Err(Exceeded { offset, message: TOO_DEEP });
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
            _ if values == MAX_VALUES => return Err(Exceeded { offset, message: TOO_MANY }),
            _ if closer.is_some() => (values, dots) = (values + 1, 0),
            _ => values += 1,
        }
    }
    Ok(())
}
