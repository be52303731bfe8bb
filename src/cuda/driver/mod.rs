//! Every call to the driver.
