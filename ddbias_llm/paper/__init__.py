"""The paper's workflow on real data: fine-tuning a model, the CEBaB and Yelp tasks, and the paper's rivals."""
