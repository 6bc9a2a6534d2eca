//! SCRAM (RFC 5802). Like Kafka, it takes names and passwords as they are, without SASLprep.

use std::ops::RangeInclusive;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use parking_lot::Mutex;
use sha2::{Digest, Sha256, Sha512};

use super::{Channel, Login};
use crate::error::{Error, ErrorExt, ErrorKind};

/// Fewer would make the proof cheap to crack, and more would let a server burn the client's time. Kafka stores from
/// 4,096 to 16,384.
const ITERATIONS: RangeInclusive<u32> = 4096..=100_000;
const ITERATIONS_PER_TURN: u32 = 256;

#[derive(Clone, Copy, Debug)]
pub(super) enum Hash {
    Sha256,
    Sha512,
}

pub(crate) struct Scram {
    hash: Hash,
    login: Login,
    /// Every broker has the same salt, so the slow part is done once.
    salted: Mutex<Option<(Recipe, Vec<u8>)>>,
}

#[derive(PartialEq)]
struct Recipe {
    salt: Vec<u8>,
    iterations: u32,
}

impl Scram {
    pub(super) fn new(hash: Hash, login: Login) -> Self {
        Self { hash, login, salted: Mutex::default() }
    }

    pub(super) fn mechanism(&self) -> &'static str {
        match self.hash {
            Hash::Sha256 => "SCRAM-SHA-256",
            Hash::Sha512 => "SCRAM-SHA-512",
        }
    }

    pub(super) async fn present(&self, channel: &mut impl Channel) -> Result<(), Error> {
        // Not from the environment's generator, which can be predicted.
        let mut nonce = [0; 24];
        getrandom::fill(&mut nonce)
            .map_err(|error| Error::new(ErrorKind::Unavailable, format!("the system gave no random bytes: {error}")))?;
        let nonce = BASE64_STANDARD.encode(nonce);
        let outcome = match self.hash {
            Hash::Sha256 => self.converse::<Hmac<Sha256>, Sha256>(&nonce, channel).await,
            Hash::Sha512 => self.converse::<Hmac<Sha512>, Sha512>(&nonce, channel).await,
        };
        outcome.map_err(|error| self.login.refused(error))
    }

    async fn converse<M: Mac + KeyInit + Clone, H: Digest>(
        &self,
        nonce: &str,
        channel: &mut impl Channel,
    ) -> Result<(), Error> {
        let greeting = format!("n={},r={nonce}", self.login.user.replace('=', "=3D").replace(',', "=2C"));
        let challenge = channel.exchange(format!("n,,{greeting}")).await?;
        let (joint_nonce, recipe) = read_challenge(&challenge, nonce)?;
        let salted = keyed::<M>(&self.salted_password::<M>(recipe).await);

        let answer = format!("c=biws,r={joint_nonce}");
        let transcript = format!("{greeting},{challenge},{answer}");
        let mut proof = sign(&salted, b"Client Key");
        let signature = sign(&keyed::<M>(&H::digest(&proof)), transcript.as_bytes());
        mix(&mut proof, &signature);
        let verdict = channel.exchange(format!("{answer},p={}", BASE64_STANDARD.encode(proof))).await?;

        let verdict = verdict.split(',').next().unwrap_or_default();
        if let Some(reason) = verdict.strip_prefix("e=") {
            return Err(denied(format!("it answered {reason:?}")));
        }
        let signature = verdict.strip_prefix("v=").and_then(|text| BASE64_STANDARD.decode(text).ok());
        let expected = keyed::<M>(&sign(&salted, b"Server Key")).chain_update(transcript);
        (expected.verify_slice(&signature.unwrap_or_default())).map_err(|_| {
            denied("its SCRAM signature is wrong, so it does not know the password and may be an impostor")
        })
    }

    /// PBKDF2, in slices between which other tasks run.
    async fn salted_password<M: Mac + KeyInit + Clone>(&self, recipe: Recipe) -> Vec<u8> {
        if let Some((_, salted)) = self.salted.lock().as_ref().filter(|(known, _)| *known == recipe) {
            return salted.clone();
        }
        let password = keyed::<M>(self.login.password.expose().as_bytes());
        let mut link = sign(&password, &[&recipe.salt[..], &1_u32.to_be_bytes()].concat());
        let mut salted = link.clone();
        for iteration in 1..recipe.iterations {
            link = sign(&password, &link);
            mix(&mut salted, &link);
            if iteration % ITERATIONS_PER_TURN == 0 {
                tokio::task::yield_now().await;
            }
        }
        *self.salted.lock() = Some((recipe, salted.clone()));
        salted
    }
}

/// Leaves out the salted password, which is as good as the password.
impl std::fmt::Debug for Scram {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Scram").field("hash", &self.hash).field("login", &self.login).finish_non_exhaustive()
    }
}

fn read_challenge<'a>(challenge: &'a str, nonce: &str) -> Result<(&'a str, Recipe), Error> {
    let mut attributes = challenge.split(',');
    let mut next = |name| attributes.next()?.strip_prefix(name);
    let (Some(joint_nonce), Some(Ok(salt)), Some(Ok(iterations))) =
        (next("r="), next("s=").map(|salt| BASE64_STANDARD.decode(salt)), next("i=").map(str::parse))
    else {
        return Err(denied("its SCRAM challenge is malformed"));
    };
    if joint_nonce.strip_prefix(nonce).is_none_or(str::is_empty) {
        return Err(denied("its SCRAM nonce does not extend this client's, so the challenge may be a replay"));
    }
    if !ITERATIONS.contains(&iterations) {
        return Err(denied(format!("it asks for {iterations} SCRAM iterations, outside {ITERATIONS:?}")));
    }
    Ok((joint_nonce, Recipe { salt, iterations }))
}

fn keyed<M: KeyInit>(key: &[u8]) -> M {
    M::new_from_slice(key).expect("HMAC takes a key of any length")
}

fn sign<M: Mac + Clone>(key: &M, message: &[u8]) -> Vec<u8> {
    key.clone().chain_update(message).finalize().into_bytes().to_vec()
}

fn mix(into: &mut [u8], other: &[u8]) {
    into.iter_mut().zip(other).for_each(|(byte, other)| *byte ^= other);
}

fn denied(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::Denied, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    // The exchange in section 3 of RFC 7677.
    const NONCE: &str = "rOprNGfwEbeRWgbNEkqO";
    const CHALLENGE: &str = "r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,s=W22ZaJ0SNY7soEsUEjb6gQ==,i=4096";
    const ANSWER: &str =
        "c=biws,r=rOprNGfwEbeRWgbNEkqO%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0,p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ=";
    const VERDICT: &str = "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=";

    struct Script<'a> {
        answers: [&'a str; 2],
        heard: Vec<String>,
    }

    impl Channel for Script<'_> {
        async fn exchange(&mut self, message: String) -> Result<String, Error> {
            self.heard.push(message);
            Ok(self.answers[self.heard.len() - 1].into())
        }
    }

    async fn converse(scram: &Scram, answers: [&str; 2]) -> Result<Vec<String>, Error> {
        let mut script = Script { answers, heard: Vec::new() };
        scram.converse::<Hmac<Sha256>, Sha256>(NONCE, &mut script).await.map(|()| script.heard)
    }

    #[tokio::test]
    async fn the_exchange_of_the_rfc_is_reproduced_also_from_the_remembered_salt() {
        let scram = Scram::new(Hash::Sha256, Login::new("user", "pencil"));
        for _ in 0..2 {
            let heard = converse(&scram, [CHALLENGE, VERDICT]).await.unwrap();
            assert_eq!(heard, ["n,,n=user,r=rOprNGfwEbeRWgbNEkqO", ANSWER]);
        }
    }

    #[tokio::test]
    async fn a_server_that_strays_from_it_is_refused() {
        let scram = Scram::new(Hash::Sha256, Login::new("user", "pencil"));
        for (challenge, verdict, cause) in [
            (CHALLENGE, &*VERDICT.replace("6rri", "7rri"), "signature is wrong"),
            (CHALLENGE, "v=6rri", "signature is wrong"),
            (CHALLENGE, "", "signature is wrong"),
            (CHALLENGE, "e=invalid-proof", "invalid-proof"),
            (&CHALLENGE.replace("W22Z", "X22Z"), VERDICT, "signature is wrong"),
            (&CHALLENGE.replace("rOpr", "xOpr"), VERDICT, "nonce"),
            ("r=rOprNGfwEbeRWgbNEkqO,s=AAAA,i=4096", VERDICT, "nonce"),
            (&CHALLENGE.replace("4096", "4095"), VERDICT, "4095 SCRAM iterations"),
            (&CHALLENGE.replace("4096", "4000000000"), VERDICT, "4000000000 SCRAM iterations"),
            (&format!("m=unknown,{CHALLENGE}"), VERDICT, "malformed"),
            ("", VERDICT, "malformed"),
        ] {
            let error = converse(&scram, [challenge, verdict]).await.unwrap_err();
            assert!(error.kind() == ErrorKind::Denied && error.to_string().contains(cause), "{error}");
        }
    }
}
