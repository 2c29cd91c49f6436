"""Sort messages by topic on two devices. The texts are model-written.

python examples/classify.py [MODEL]
"""

import sys

import pandas as pd
from transformers import AutoModelForSequenceClassification

import ds_toolkit

name = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
topics = {
    "billing": ["I was charged twice", "Where is my invoice?", "Please refund my order", "The price went up"],
    "login": ["I forgot my password", "My account is locked", "The sign-in code never came", "Reset my user name"],
}
frame = pd.DataFrame([{"text": text, "label": topic} for topic, texts in topics.items() for text in texts])

classifier = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(topics))
with ds_toolkit.Model(classifier, devices=2, strategy="zero2") as model:
    model.fit(frame, epochs=8, batch_size=8, learning_rate=3e-4)
    print(model.predict(["Why did you bill me again?", "I cannot sign in"]))
    model.save("runs/topics")
