//! The business: orders, and the invoice that each deserves.

use std::fmt;

use serde::{Deserialize, Serialize};

/// As JSON, `{"id": "o-17", "customer": "ann", "amount_cents": 1250}`. Other fields are ignored.
#[derive(Debug, Serialize, Deserialize)]
pub struct Order {
    pub id: Id,
    pub customer: Id,
    pub amount_cents: u64,
}

#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Invoice {
    pub order: Id,
    pub customer: Id,
    pub net_cents: u64,
    pub tax_cents: u64,
}

impl Invoice {
    pub fn for_order(order: &Order) -> Self {
        let (net_cents, tax_cents) = (order.amount_cents, order.amount_cents / 5);
        Self { order: order.id.clone(), customer: order.customer.clone(), net_cents, tax_cents }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged, expecting = "`id` and `customer` must each be a string or a whole number")]
pub enum Id {
    Text(String),
    Number(u64),
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Text(text) => text.fmt(f),
            Self::Number(number) => number.fmt(f),
        }
    }
}
