"""The Online Retail table to probability caches: python retail_to_cache.py LINES.parquet FOLDER [BACKBONE]"""

import sys
from datetime import date, timedelta

import polars as pl
import ray
import torch
from transformers import AutoModel, AutoTokenizer

from riskheads import CacheWriter

SPLITS = {date(2011, 3, 1): "train", date(2011, 6, 1): "train", date(2011, 9, 1): "test"}
SENTENCE = "{} number {}: {} items, {} pounds, {} days ago"


def customers(lines, as_of):
    """For each customer, a sentence for each invoice before `as_of`, and a label from the 90 days after."""
    invoices = (
        lines.drop_nulls("CustomerID")
        .group_by(pl.col("InvoiceNo").cast(pl.String), customer_id=pl.col("CustomerID").cast(pl.Int64))
        .agg(
            time=pl.min("InvoiceDate"),
            items=pl.sum("Quantity"),
            amount=(pl.col("Quantity") * pl.col("UnitPrice")).sum(),
        )
        .with_columns(cancelled=pl.col("InvoiceNo").str.starts_with("C"))
        .sort("time", "InvoiceNo")
    )
    before = pl.col("time") < as_of
    kind = pl.when("cancelled").then(pl.lit("Cancelled order")).otherwise(pl.lit("Purchase"))
    sizes = pl.col("items").abs().cast(int), pl.col("amount").abs().round().cast(int)
    sentence = pl.format(
        SENTENCE, kind, pl.int_range(1, pl.len() + 1), *sizes, (as_of - pl.col("time")).dt.total_days()
    )
    later = pl.col("cancelled") & ~before & (pl.col("time") < as_of + timedelta(90))
    rows = invoices.group_by("customer_id").agg(
        sentences=sentence.filter(before).tail(64), label=later.sum().clip(0, 2)
    )
    return rows.filter(pl.col("sentences").list.len() > 0).sort("customer_id")


class Embed:
    def __init__(self, folder, backbone):
        self.folder, self.backbone = folder, backbone
        self.tokenizer = AutoTokenizer.from_pretrained(backbone)
        self.model = AutoModel.from_pretrained(backbone).eval().to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.inference_mode()
    def embed(self, sentences):
        tokens = self.tokenizer(sentences, padding=True, return_tensors="pt").to(self.model.device)
        summed = (self.model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed).cpu()

    def __call__(self, batch):
        rows, as_of = batch.to_pydict(), batch["as_of"][0].as_py()
        lengths, flat = list(map(len, rows["sentences"])), [text for some in rows.pop("sentences") for text in some]
        vectors = torch.cat([self.embed(flat[start : start + 128]) for start in range(0, len(flat), 128)])
        source = f"{as_of} from {rows['customer_id'][0]}"
        with CacheWriter(
            f"{self.folder}/{SPLITS[as_of]}", "probability", source=source, backbone=self.backbone
        ) as writer:
            writer.write(hidden_states=vectors.split(lengths), tx_length=lengths, **rows)
        return {"customers": [len(lengths)]}


if __name__ == "__main__":
    file, folder, backbone = (*sys.argv[1:], "sentence-transformers/all-MiniLM-L6-v2")[:3]
    tables = [customers(pl.read_parquet(file), as_of).with_columns(as_of=as_of) for as_of in SPLITS]
    rows = ray.data.from_arrow([block.to_arrow() for table in tables for block in table.iter_slices(256)])
    gpus = int(ray.cluster_resources().get("GPU", 0))
    workers = ray.data.ActorPoolStrategy(size=gpus or int(ray.cluster_resources()["CPU"]))
    options = {"batch_size": None, "batch_format": "pyarrow", "num_cpus": 1, "num_gpus": min(gpus, 1)}
    done = rows.map_batches(Embed, fn_constructor_args=(folder, backbone), compute=workers, **options)
    print(sum(row["customers"] for row in done.iter_rows()), "rows are in", folder)
