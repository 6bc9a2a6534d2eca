//! Keys and values as JSON.

use serde::Serialize;

use crate::error::{Error, ErrorExt, ErrorKind};
use crate::record::Record;

impl Record<'_> {
    /// Sets the key to `key` as JSON. A string keeps its quotes, so it is not the key that [`key`](Self::key) would
    /// set, and a `HashMap`'s order varies, and with it the partition.
    pub fn json_key(self, key: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        let json = self.encode("key", key)?;
        Ok(self.key(json))
    }

    /// Sets the value to `value` as JSON. `None` becomes the text `null`, which is no tombstone.
    ///
    /// ```
    /// # use semel_client::Record;
    /// let record = Record::to("totals").key("o-17").json_value(&[1250, 990])?;
    /// assert_eq!(record, Record::to("totals").key("o-17").value("[1250,990]"));
    /// # Ok::<(), semel_client::Error>(())
    /// ```
    pub fn json_value(self, value: &(impl Serialize + ?Sized)) -> Result<Self, Error> {
        let json = self.encode("value", value)?;
        Ok(self.value(json))
    }

    fn encode(&self, part: &str, content: &(impl Serialize + ?Sized)) -> Result<Vec<u8>, Error> {
        serde_json::to_vec(content).map_err(|cause| {
            let message = format!("the {part} of a record for {:?} cannot be written as JSON: {cause}", self.topic());
            Error::new(ErrorKind::Rejected, message)
        })
    }
}
