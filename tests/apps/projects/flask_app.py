import os

from flask import Flask
from flask_migrate import Migrate
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy.exc import IntegrityError

options = {"pool_size": 2, "max_overflow": 0}
if os.environ["POOL"] != "usual":
    from shardpool.integrations.sqlalchemy import ShardPool

    options |= {"poolclass": ShardPool, "lazy_begin": os.environ["POOL"] == "lazy_begin"}

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"].replace(":", "+psycopg:", 1)
app.config["SQLALCHEMY_ENGINE_OPTIONS"] = options
db = SQLAlchemy(app)
Migrate(app, db)


class Note(db.Model):
    id = db.mapped_column(db.Integer, primary_key=True)
    text = db.mapped_column(db.Text, unique=True)


@app.post("/notes/<text>")
def add(text):
    db.session.add(note := Note(text=text))
    try:
        db.session.commit()
    except IntegrityError:
        return "taken", 409
    return str(note.id), 201


@app.get("/notes/<int:number>")
def read(number):
    return db.get_or_404(Note, number).text


@app.get("/pool")
def pool():
    return type(db.engine.pool).__name__
