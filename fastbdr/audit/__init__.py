"""Label audits of a whole data set, and the readers of tables, texts and images."""
