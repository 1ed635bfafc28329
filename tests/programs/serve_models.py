"""Serve: a FastAPI ingress before two models, with batching, streaming and an update, called on localhost."""

import ray
import requests
from fastapi import FastAPI, HTTPException
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from ray import serve

URL = "http://localhost:8000/reviews"

ray.init()
api = FastAPI()


class Review(BaseModel):
    text: str


@serve.deployment(ray_actor_options={"num_cpus": 0.25})
class Tokenizer:
    def __call__(self, text):
        return text.lower().split()


@serve.deployment(num_replicas=2, ray_actor_options={"num_cpus": 0.25}, user_config={"liked": ["good"]})
class Sentiment:
    def reconfigure(self, config):
        self.liked = config["liked"]

    @serve.batch(max_batch_size=4)
    async def __call__(self, texts):
        return [sum(word in self.liked for word in words) for words in texts]


@serve.deployment(ray_actor_options={"num_cpus": 0.25})
@serve.ingress(api)
class Reviews:
    def __init__(self, tokenizer, sentiment):
        self.tokenizer, self.sentiment = tokenizer, sentiment

    @api.post("/score")
    async def score(self, review: Review):
        if not review.text:
            raise HTTPException(400, "The review is empty.")
        return await self.sentiment.remote(self.tokenizer.remote(review.text))

    @api.get("/words")
    async def words(self, text: str):
        return StreamingResponse(f"{word}\n" for word in await self.tokenizer.remote(text))


@ray.remote
def score(text):
    return requests.post(f"{URL}/score", json={"text": text}).json()


handle = serve.run(Reviews.bind(Tokenizer.bind(), Sentiment.bind()), route_prefix="/reviews")
scores = [requests.post(f"{URL}/score", json={"text": "Good food good wine"}).json()]
assert requests.post(f"{URL}/score", json={"text": ""}).status_code == 400
assert list(requests.get(f"{URL}/words", {"text": "A B"}, stream=True).iter_lines()) == [b"a", b"b"]
assert handle.score.remote(Review(text="good")).result() == 1
assert ray.get([score.remote("good " * count) for count in range(1, 9)]) == list(range(1, 9))

generous = Sentiment.options(user_config={"liked": ["good", "wine"]})
serve.run(Reviews.bind(Tokenizer.bind(), generous.bind()), route_prefix="/reviews")
scores.append(requests.post(f"{URL}/score", json={"text": "Good food good wine"}).json())
assert serve.status().applications["default"].status == "RUNNING"
serve.shutdown()
print("RESULT", scores)
